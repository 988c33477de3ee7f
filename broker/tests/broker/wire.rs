//! Frames over a blocking socket, through the client's codec and not the broker's.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use servicebus_broker::{Broker, Value};
use servicebus_message::codec;

pub const PATIENCE: Duration = Duration::from_secs(30);
pub const AMQP: &[u8; 8] = b"AMQP\x00\x01\x00\x00";
pub const SASL: &[u8; 8] = b"AMQP\x03\x01\x00\x00";

pub const OPEN: u64 = 0x10;
pub const BEGIN: u64 = 0x11;
pub const ATTACH: u64 = 0x12;
pub const FLOW: u64 = 0x13;
pub const TRANSFER: u64 = 0x14;
pub const DISPOSITION: u64 = 0x15;
pub const DETACH: u64 = 0x16;
pub const END: u64 = 0x17;
pub const CLOSE: u64 = 0x18;
pub const ERROR: u64 = 0x1d;
pub const ACCEPTED: u64 = 0x24;
pub const REJECTED: u64 = 0x25;
pub const RELEASED: u64 = 0x26;
pub const MODIFIED: u64 = 0x27;
pub const SOURCE: u64 = 0x28;
pub const TARGET: u64 = 0x29;
pub const COORDINATOR: u64 = 0x30;
pub const DECLARE: u64 = 0x31;
pub const DISCHARGE: u64 = 0x32;
pub const DECLARED: u64 = 0x33;
pub const TRANSACTIONAL_STATE: u64 = 0x34;
pub const SASL_MECHANISMS: u64 = 0x40;
pub const SASL_INIT: u64 = 0x41;
pub const SASL_OUTCOME: u64 = 0x44;

pub const NULL: Value = Value::Null;

/// A described list of anything that converts into values.
macro_rules! composite {
    ($code:expr $(, $field:expr)* $(,)?) => {
        $crate::wire::described($code, servicebus_broker::Value::List(vec![$($field.into()),*]))
    };
}

macro_rules! map {
    ($($key:expr => $value:expr),* $(,)?) => {
        servicebus_broker::Value::Map(vec![$(($key.into(), $value.into())),*])
    };
}

pub(crate) use {composite, map};

pub fn described(code: u64, value: Value) -> Value {
    Value::Described(Box::new(code.into()), Box::new(value))
}

pub fn symbol(text: &str) -> Value {
    Value::Symbol(text.to_owned())
}

pub fn encode(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec::encode(value, &mut bytes);
    bytes
}

pub trait Composite {
    fn code(&self) -> u64;
    fn field(&self, position: usize) -> &Value;

    /// The condition of an error, or the empty string for none.
    fn condition(&self) -> String {
        self.field(0).as_str().unwrap_or_default().to_owned()
    }
}

impl Composite for Value {
    fn code(&self) -> u64 {
        match self {
            Value::Described(code, _) => code.as_i64().unwrap() as u64,
            other => panic!("{other:?} has no descriptor"),
        }
    }

    fn field(&self, position: usize) -> &Value {
        static MISSING: Value = NULL;
        match self {
            Value::Described(_, list) => list.as_slice().unwrap().get(position).unwrap_or(&MISSING),
            _ => &MISSING,
        }
    }
}

#[derive(Debug)]
pub struct Frame {
    pub size: usize,
    pub body: Value,
    pub payload: Vec<u8>,
}

pub trait Stream: Read + Write {}

impl<S: Read + Write> Stream for S {}

pub trait Dial {
    fn dial(&self) -> Box<dyn Stream>;
}

impl Dial for Broker {
    fn dial(&self) -> Box<dyn Stream> {
        let stream = TcpStream::connect(self.address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        Box::new(stream)
    }
}

pub struct Wire(Box<dyn Stream>);

impl Wire {
    pub fn connect(broker: &impl Dial) -> Self {
        Self(broker.dial())
    }

    /// Tells whether the broker still takes bytes.
    pub fn write(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).is_ok()
    }

    pub fn write_body(&mut self, kind: u8, body: &[u8]) -> bool {
        let size = (body.len() as u32 + 8).to_be_bytes();
        self.write(&[&size[..], &[2, kind, 0, 0], body].concat())
    }

    pub fn send(&mut self, performative: Value) {
        let is_sasl = performative.code() >= SASL_MECHANISMS;
        assert!(self.write_body(is_sasl.into(), &encode(&performative)));
    }

    pub fn exchange_headers(&mut self, header: &[u8; 8]) -> [u8; 8] {
        self.write(header);
        self.read_bytes(8).unwrap().try_into().unwrap()
    }

    /// Gives the code of the outcome, of which 0 is success.
    pub fn authenticate(&mut self, mechanism: &str, response: &[u8]) -> Value {
        assert_eq!(&self.exchange_headers(SASL), SASL);
        let offer = self.expect(SASL_MECHANISMS);
        assert!(offer.field(0).as_slice().unwrap().contains(&symbol(mechanism)));
        self.send(composite![SASL_INIT, symbol(mechanism), response.to_vec()]);
        self.expect(SASL_OUTCOME).field(0).clone()
    }

    /// The next frame, with a null body for a heartbeat, or nothing once the socket has ended.
    pub fn read(&mut self) -> Option<Frame> {
        let size = u32::from_be_bytes(self.read_bytes(4)?.try_into().unwrap()) as usize;
        let bytes = self.read_bytes(size - 4)?;
        let mut rest = &bytes[4..];
        let body = if rest.is_empty() { NULL } else { codec::decode(&mut rest).unwrap() };
        let payload = rest.to_vec();
        Some(Frame { size, body, payload })
    }

    pub fn expect(&mut self, code: u64) -> Value {
        let body = self.read().expect("the connection is open").body;
        assert_eq!(body.code(), code, "{body:?}");
        body
    }

    pub fn read_to_end(&mut self) -> Vec<u8> {
        std::iter::from_fn(|| self.read_bytes(1)).flatten().collect()
    }

    fn read_bytes(&mut self, count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; count];
        match self.0.read_exact(&mut bytes).map_err(|error| error.kind()) {
            Ok(()) => Some(bytes),
            Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => panic!("the broker is silent"),
            Err(_) => None,
        }
    }
}
