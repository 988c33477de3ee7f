//! The broker's negotiation frames, cut down to the few plain fields that fe2o3 needs.
//!
//! fe2o3's decoder recurses without a bound, allocates a declared length before it checks it, and
//! fails on legal frames: string keys in an error's `info`, an empty array, an array of maps. So it
//! never sees a peer's bytes, and errors, filters and link properties are read on our side.

use servicebus_message::Value;

use crate::frame::{self, Fields, Frame, Tail, code, composite};

pub(super) fn write(frame: &Frame<'_>, out: &mut Vec<u8>) {
    let fields = &frame.fields;
    let plain = |index| plain(fields, index);
    let terminus = |index, code| fields.item(index).map(|_| composite(code, Vec::new())).into();
    let kept = match fields.code {
        code::SASL_MECHANISMS => vec![mechanisms(fields)],
        code::SASL_OUTCOME => vec![plain(0)],
        code::OPEN | code::BEGIN => (0..4).map(plain).collect(),
        code::ATTACH => {
            let termini = [terminus(5, code::SOURCE), terminus(6, code::TARGET)];
            let initial_delivery_count = [Value::Null, Value::Null, plain(9)];
            (0..5).map(plain).chain(termini).chain(initial_delivery_count).collect()
        }
        // fe2o3 answers a detach that does not close by attaching again, which could lock a session.
        code::DETACH => vec![plain(0), true.into()],
        _ => vec![Value::Null],
    };
    frame::write(out, frame.channel, fields.code, &kept, Tail::None);
}

fn plain(fields: &Fields<'_>, index: usize) -> Value {
    match fields.value(index) {
        value @ (Value::Bool(_)
        | Value::U8(_)
        | Value::U16(_)
        | Value::U32(_)
        | Value::String(_)) => value,
        _ => Value::Null,
    }
}

fn mechanisms(fields: &Fields<'_>) -> Value {
    let offered = fields.value(0);
    let offered = offered.as_slice().unwrap_or(std::slice::from_ref(&offered));
    let names: Vec<_> = offered.iter().filter_map(Value::as_str).map(str::to_owned).collect();
    match names.is_empty() {
        true => Value::Null,
        false => Value::Array(names.into_iter().map(Value::Symbol).collect()),
    }
}
