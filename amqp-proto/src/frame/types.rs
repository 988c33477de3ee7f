//! The composite types of AMQP 1.0, with the standard's fields in the standard's order.

use super::composite::{Composite, Field, code, composites};
use crate::codec::{Item, Writer};

/// Which end of a link speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The end that sends messages.
    #[default]
    Sender,
    /// The end that receives them.
    Receiver,
}

impl Field<'_> for Role {
    fn read(item: Item<'_>) -> Option<Self> {
        Some(if item.as_bool()? { Self::Receiver } else { Self::Sender })
    }

    fn write(&self, writer: &mut Writer) {
        writer.boolean(*self == Self::Receiver);
    }
}

/// Text that is written as a `symbol`, and read from a string too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Symbol<'a>(pub &'a str);

impl<'a> Field<'a> for Symbol<'a> {
    fn read(item: Item<'a>) -> Option<Self> {
        item.as_str().map(Self)
    }

    fn write(&self, writer: &mut Writer) {
        writer.symbol(self.0);
    }
}

composites! {
    /// Opens a connection.
    Open = OPEN {
        container_id: Option<&'a str>,
        hostname: Option<&'a str>,
        max_frame_size: Option<u32>,
        channel_max: Option<u16>,
        idle_time_out: Option<u32>,
        outgoing_locales: Item<'a>,
        incoming_locales: Item<'a>,
        offered_capabilities: Item<'a>,
        desired_capabilities: Item<'a>,
        properties: Item<'a>,
    }

    /// Begins a session.
    Begin = BEGIN {
        remote_channel: Option<u16>,
        next_outgoing_id: u32,
        incoming_window: u32,
        outgoing_window: u32,
        handle_max: Option<u32>,
        offered_capabilities: Item<'a>,
        desired_capabilities: Item<'a>,
        properties: Item<'a>,
    }

    /// Attaches a link.
    Attach = ATTACH {
        name: &'a str,
        handle: u32,
        role: Role,
        snd_settle_mode: Option<u8>,
        rcv_settle_mode: Option<u8>,
        source: Item<'a>,
        target: Item<'a>,
        unsettled: Item<'a>,
        incomplete_unsettled: Option<bool>,
        initial_delivery_count: Option<u32>,
        max_message_size: Option<u64>,
        offered_capabilities: Item<'a>,
        desired_capabilities: Item<'a>,
        properties: Item<'a>,
    }

    /// Gives a session's window and, with a handle, a link's credit.
    Flow = FLOW {
        next_incoming_id: Option<u32>,
        incoming_window: u32,
        next_outgoing_id: u32,
        outgoing_window: u32,
        handle: Option<u32>,
        delivery_count: Option<u32>,
        link_credit: Option<u32>,
        available: Option<u32>,
        drain: bool,
        echo: bool,
        properties: Item<'a>,
    }

    /// Carries a message, or a part of one.
    Transfer = TRANSFER {
        handle: u32,
        delivery_id: Option<u32>,
        delivery_tag: Option<&'a [u8]>,
        message_format: Option<u32>,
        settled: Option<bool>,
        more: bool,
        rcv_settle_mode: Option<u8>,
        state: Item<'a>,
        resume: bool,
        aborted: bool,
        batchable: bool,
    }

    /// Gives the state of a range of deliveries.
    Disposition = DISPOSITION {
        role: Role,
        first: u32,
        last: Option<u32>,
        settled: bool,
        state: Item<'a>,
        batchable: bool,
    }

    /// Detaches a link.
    Detach = DETACH {
        handle: u32,
        closed: bool,
        error: Option<Error<'a>>,
    }

    /// Ends a session.
    End = END {
        error: Option<Error<'a>>,
    }

    /// Closes a connection.
    Close = CLOSE {
        error: Option<Error<'a>>,
    }

    /// Why a peer refused or ended something.
    Error = ERROR {
        condition: Option<Symbol<'a>>,
        description: Option<&'a str>,
        info: Item<'a>,
    }

    /// Where a link's messages come from.
    Source = SOURCE {
        address: Option<&'a str>,
        durable: Item<'a>,
        expiry_policy: Item<'a>,
        timeout: Item<'a>,
        dynamic: Item<'a>,
        dynamic_node_properties: Item<'a>,
        distribution_mode: Option<Symbol<'a>>,
        filter: Item<'a>,
        default_outcome: Item<'a>,
        outcomes: Item<'a>,
        capabilities: Item<'a>,
    }

    /// Where a link's messages go.
    Target = TARGET {
        address: Option<&'a str>,
        durable: Item<'a>,
        expiry_policy: Item<'a>,
        timeout: Item<'a>,
        dynamic: Item<'a>,
        dynamic_node_properties: Item<'a>,
        capabilities: Item<'a>,
    }

    /// The outcome that refuses a message.
    Rejected = REJECTED {
        error: Option<Error<'a>>,
    }

    /// The outcome that gives a message back, changed.
    Modified = MODIFIED {
        delivery_failed: Option<bool>,
        undeliverable_here: Option<bool>,
        message_annotations: Item<'a>,
    }

    /// Ends a transaction.
    Discharge = DISCHARGE {
        txn_id: &'a [u8],
        fail: bool,
    }

    /// The answer that names a new transaction.
    Declared = DECLARED {
        txn_id: &'a [u8],
    }

    /// Puts a delivery, or its outcome, into a transaction.
    TransactionalState = TRANSACTIONAL_STATE {
        txn_id: &'a [u8],
        outcome: Item<'a>,
    }

    /// The ways of signing in that a server offers.
    SaslMechanisms = SASL_MECHANISMS {
        sasl_server_mechanisms: Item<'a>,
    }

    /// The client's choice among them.
    SaslInit = SASL_INIT {
        mechanism: Symbol<'a>,
        initial_response: Option<&'a [u8]>,
        hostname: Option<&'a str>,
    }

    /// Whether signing in worked.
    SaslOutcome = SASL_OUTCOME {
        code: u8,
        additional_data: Option<&'a [u8]>,
    }
}
