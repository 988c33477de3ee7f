//! A connection, its clock, and the broker's end of its wire.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use servicebus_amqp_proto::client::*;
use servicebus_amqp_proto::codec::Item;
use servicebus_amqp_proto::frame::{self, *};

pub const SECOND: Duration = Duration::from_secs(1);
/// The client's defaults.
pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const IDLE: Duration = Duration::from_secs(90);
/// The first delivery-count of a receive link, so that every test sees the counter wrap.
pub const FIRST_COUNT: u32 = u32::MAX - 1;
pub const MAX_FRAME: usize = 1024;
pub const RECEIVER: LinkKind = LinkKind::Receiver(SettleMode::Confirmed);
/// Added to the client's channels, so that the two ends never agree by chance.
const CHANNEL_SHIFT: u16 = 7;

/// The client's next frame, which has to be of this kind.
macro_rules! sent {
    ($rig:expr, $kind:ident) => {
        match $rig.read().expect(concat!("no ", stringify!($kind), " was sent")).performative {
            servicebus_amqp_proto::frame::Performative::$kind(it) => it,
            other => panic!("{other:?} is no {}", stringify!($kind)),
        }
    };
}
pub(crate) use sent;

macro_rules! assert_is {
    ($value:expr, $pattern:pat $(if $guard:expr)?) => {
        match $value {
            $pattern $(if $guard)? => {}
            other => panic!("{other:?} is not {}", stringify!($pattern)),
        }
    };
}
pub(crate) use assert_is;

pub struct Rig {
    pub client: Connection,
    pub now: Instant,
    /// Where the broker's frames go: the session that it has begun last.
    pub channel: u16,
    /// The client's limit for one frame, as the broker's Open gave it.
    max_frame: usize,
    written: VecDeque<Frame<'static>>,
    events: Vec<Event>,
    last_ticket: u64,
}

impl Rig {
    pub fn new() -> Self {
        Self::opened_with(Open { max_frame_size: Some(MAX_FRAME as u32), ..Open::default() })
    }

    pub fn opened_with(open: Open<'_>) -> Self {
        let now = Instant::now();
        let mut rig = Self {
            client: Connection::new(Timeouts { answer: TIMEOUT, idle: IDLE }, now),
            now,
            channel: 0,
            max_frame: open.max_frame_size.map_or(MAX_FRAME_SIZE, |size| size as usize),
            written: VecDeque::new(),
            events: Vec::new(),
            last_ticket: 0,
        };
        rig.say(&open);
        rig
    }

    pub fn with(kind: LinkKind) -> (Self, LinkId) {
        let mut rig = Self::new();
        let link = rig.attach(kind);
        (rig, link)
    }

    /// A receiver that has been given these deliveries.
    pub fn holding(ids: &[u32]) -> (Self, LinkId) {
        let (mut rig, link) = Self::with(RECEIVER);
        rig.client.grant(link, ids.len() as u32);
        sent!(rig, Flow);
        for id in ids {
            rig.deliver(*id, b"");
            assert_is!(rig.event(link), Some(Event::Delivery(..)));
        }
        (rig, link)
    }

    pub fn start_attach(&mut self, kind: LinkKind, placement: Placement) -> (LinkId, SessionId) {
        self.try_attach(kind, placement).unwrap()
    }

    pub fn try_attach(
        &mut self,
        kind: LinkKind,
        placement: Placement,
    ) -> Result<(LinkId, SessionId), Cause> {
        let (name, address) = (self.ticket().0.to_string(), "orders".into());
        let server_timeout = Timeouts { answer: TIMEOUT, idle: IDLE }.patience();
        let plan = LinkPlan { name, kind, address, capability: None, server_timeout };
        self.client.attach(&plan, placement, self.now)
    }

    pub fn attach(&mut self, kind: LinkKind) -> LinkId {
        self.attach_at(kind, Placement::Any).0
    }

    pub fn attach_at(&mut self, kind: LinkKind, placement: Placement) -> (LinkId, SessionId) {
        let (link, session) = self.start_attach(kind, placement);
        self.grant_attaches();
        assert_is!(self.event(link), Some(Event::Attached(..)));
        (link, session)
    }

    /// Agrees to every Begin and Attach that the client has sent. Handles are the client's own.
    pub fn grant_attaches(&mut self) {
        while let Some(Frame { channel, performative, .. }) = self.read() {
            match performative {
                Performative::Begin(_) => self.begin(channel),
                Performative::Attach(attach) => {
                    self.channel = channel + CHANNEL_SHIFT;
                    self.say(&granted(*attach));
                }
                _ => {}
            }
        }
    }

    pub fn begin(&mut self, clients: u16) {
        self.channel = clients + CHANNEL_SHIFT;
        self.say(&Begin { remote_channel: Some(clients), incoming_window: 1, ..Begin::default() });
    }

    pub fn ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    pub fn send(&mut self, link: LinkId, payload: impl Into<Bytes>) -> Ticket {
        let ticket = self.ticket();
        self.client.send(link, OutgoingDelivery::plain(payload.into()), ticket);
        ticket
    }

    pub fn settle(&mut self, link: LinkId, id: u32, state: DeliveryState) -> Ticket {
        let ticket = self.ticket();
        self.client.settle(link, id, state, ticket);
        ticket
    }

    pub fn probe(&mut self, link: LinkId) -> Ticket {
        let ticket = self.ticket();
        self.client.probe(link, ticket);
        ticket
    }

    pub fn say<'a>(&mut self, performative: &impl Composite<'a>) {
        self.say_with(performative, b"");
    }

    pub fn say_with<'a>(&mut self, performative: &impl Composite<'a>, payload: &[u8]) {
        let mut bytes = Vec::new();
        frame::write_with(&mut bytes, self.channel, performative, |out| out.extend(payload));
        assert_eq!(self.client.handle_input(&bytes, self.now), bytes.len());
    }

    pub fn deliver(&mut self, id: u32, payload: &[u8]) {
        self.say_with(&transfer(id), payload);
    }

    /// A flow for the link with handle 0.
    pub fn flow(&mut self, delivery_count: u32, credit: u32) {
        self.say(&flow(delivery_count, credit));
    }

    /// Settles a range of deliveries, speaking as `role`.
    pub fn report(&mut self, role: Role, first: u32, last: u32, state: &[u8]) {
        let (last, state) = (Some(last), Item::first(state));
        self.say(&Disposition { role, first, last, settled: true, state, batchable: false });
    }

    /// Takes one write of the client's, and says how long it was.
    pub fn take_write(&mut self) -> usize {
        let mut out = Vec::new();
        self.client.poll_transmit(&mut out, self.now);
        self.client.handle_sent();
        let (length, mut rest) = (out.len(), &*out.leak());
        while let Some(size) = rest.first_chunk().map(|size| u32::from_be_bytes(*size)) {
            assert!(size as usize <= self.max_frame, "a frame of {size} bytes");
            self.written.push_back(Frame::take(&mut rest).unwrap().unwrap());
        }
        length
    }

    pub fn read(&mut self) -> Option<Frame<'static>> {
        if self.written.is_empty() {
            self.take_write();
        }
        self.written.pop_front()
    }

    pub fn read_all(&mut self) -> Vec<Frame<'static>> {
        std::iter::from_fn(|| self.read()).collect()
    }

    #[track_caller]
    pub fn expect_silence(&mut self) {
        assert_is!(self.read(), None);
    }

    /// Lets time pass as the driver would. The broker reads all, and says only that it lives.
    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            self.client.handle_input(HEARTBEAT, self.now);
            self.client.handle_timeout(self.now);
            while self.take_write() > 0 {}
            if self.now == end {
                return;
            }
            self.now = self.client.poll_timeout().min(self.now + IDLE / 2).min(end);
        }
    }

    fn take_event(&mut self, wanted: impl Fn(&Event) -> bool) -> Option<Event> {
        self.events.extend(std::iter::from_fn(|| self.client.poll_event()));
        self.events.iter().position(wanted).map(|position| self.events.remove(position))
    }

    /// The link's next event.
    pub fn event(&mut self, link: LinkId) -> Option<Event> {
        self.take_event(|event| {
            matches!(event, Event::Attached(id, _) | Event::Delivery(id, _) | Event::Drained(id)
                | Event::Ended(id, _) if *id == link)
        })
    }

    pub fn answer(&mut self, ticket: Ticket) -> Option<Result<Answer, Failure>> {
        match self.take_event(|event| matches!(event, Event::Answered(it, _) if *it == ticket))? {
            Event::Answered(_, answer) => Some(answer),
            _ => None,
        }
    }
}

pub fn granted(attach: Attach<'_>) -> Attach<'_> {
    match attach.role {
        Role::Sender => Attach { role: Role::Receiver, ..attach },
        _ => Attach { role: Role::Sender, initial_delivery_count: Some(FIRST_COUNT), ..attach },
    }
}

/// It leaves the session's window wide open.
pub fn flow(delivery_count: u32, credit: u32) -> Flow<'static> {
    Flow {
        incoming_window: u32::MAX,
        handle: Some(0),
        delivery_count: Some(delivery_count),
        link_credit: Some(credit),
        ..Flow::default()
    }
}

pub fn transfer(id: u32) -> Transfer<'static> {
    Transfer { delivery_id: Some(id), delivery_tag: Some(&[7; 16]), ..Transfer::default() }
}

pub fn error(condition: &str) -> Option<Error<'_>> {
    Some(Error { condition: Some(Symbol(condition)), description: Some("why"), info: Item::NULL })
}

pub const ACCEPTED: &[u8] = &[0x00, 0x53, code::ACCEPTED, 0x45];

pub fn rejected(condition: &str) -> Vec<u8> {
    Rejected { error: error(condition) }.to_bytes()
}
