//! Reading messages without locking them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use servicebus_message::{SessionMismatch, clock};
use servicebus_processor::{Error, ErrorKind, MessageState, ReceivedMessage, Receiver};

use crate::Selection;
pub use crate::partitions::peek_in_order;
use crate::text::{cannot, refusal};

/// The most that Service Bus gives for one request.
pub const PAGE: usize = 250;

/// The sequence number of a malformed message whose own can't be read.
pub const UNNUMBERED: i64 = 0;

/// An entity's messages, one request at a time.
pub struct Pages {
    receiver: Receiver,
    unread: VecDeque<RangeInclusive<i64>>,
    malformed: PassedOver,
}

/// What can be read of the malformed messages that peeks pass.
#[derive(Default)]
struct PassedOver {
    passed: Arc<Mutex<BTreeMap<i64, ReceivedMessage>>>,
    in_last_page: BTreeSet<i64>,
    /// Those can't be told apart, and so count as one.
    has_given_unnumbered: bool,
}

impl Pages {
    /// The messages from the sequence number `from` on.
    pub fn new(receiver: &Receiver, from: i64) -> Self {
        Self::within(receiver, [from..=i64::MAX])
    }

    pub(crate) fn within(
        receiver: &Receiver,
        ranges: impl IntoIterator<Item = RangeInclusive<i64>>,
    ) -> Self {
        let unread = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        Self { receiver: receiver.clone(), unread, malformed: PassedOver::default() }
    }

    /// Has each malformed message stand in its page, without its body, so that counts include it.
    /// The receiver must be used for nothing else.
    #[must_use]
    pub fn with_malformed(self) -> Self {
        let passed = Arc::clone(&self.malformed.passed);
        self.receiver.operate(move |head| _ = passed.lock().insert(head.sequence_number(), head));
        self
    }

    /// The next messages, of which there is at least one, or `None` at the end.
    pub async fn next(&mut self, at_most: usize) -> Result<Option<Vec<ReceivedMessage>>, Error> {
        while let Some(range) = self.unread.front().cloned() {
            let (from, to) = (*range.start(), *range.end());
            let numbers =
                usize::try_from(to.abs_diff(from)).map_or(PAGE, |it| it.saturating_add(1));
            let peeked =
                peek_in_order(&self.receiver, from, at_most.min(numbers).clamp(1, PAGE)).await;
            let what = || format!("peek at {}", self.receiver.entity());
            let mut page = peeked.map_err(|error| cannot(what(), &error))?;
            let last = page.last().map(ReceivedMessage::sequence_number);
            match last.filter(|last| (from..to).contains(last)) {
                Some(last) => self.unread[0] = last + 1..=to,
                None => _ = self.unread.pop_front(),
            }
            page.retain(|message| range.contains(&message.sequence_number()));
            self.malformed.add_to(&mut page, from..=last.map_or(to, |last| last.min(to)));
            if !page.is_empty() {
                return Ok(Some(page));
            }
        }
        Ok(None)
    }

    /// Whether a message of the last page is only what can be read of a malformed one.
    pub fn is_malformed(&self, message: &ReceivedMessage) -> bool {
        self.malformed.in_last_page.contains(&message.sequence_number())
    }
}

impl PassedOver {
    /// Those outside of the page's `range` are passed again with their own page.
    fn add_to(&mut self, page: &mut Vec<ReceivedMessage>, range: RangeInclusive<i64>) {
        let mut passed = std::mem::take(&mut *self.passed.lock());
        passed.retain(|number, _| match *number {
            UNNUMBERED => !std::mem::replace(&mut self.has_given_unnumbered, true),
            _ => range.contains(number),
        });
        self.in_last_page = passed.keys().copied().collect();
        if !passed.is_empty() {
            page.extend(passed.into_values());
            page.sort_by_key(ReceivedMessage::sequence_number);
        }
    }
}

/// The selected messages of an entity. Its user bounds it by [`seen`](Self::seen), or just stops.
pub struct Search {
    pages: Pages,
    selection: Selection,
    seen: usize,
}

impl Search {
    /// A search from the sequence number `from` on.
    pub fn new(receiver: &Receiver, selection: &Selection, from: i64) -> Result<Self, Error> {
        selection.check()?;
        let mut numbers = selection.sequence_number.clone();
        numbers.retain(|number| *number >= from);
        numbers.sort_unstable();
        numbers.dedup();
        let pages = match selection.sequence_number.is_empty() {
            true => Pages::new(receiver, from),
            false => Pages::within(receiver, numbers.into_iter().map(|it| it..=it)),
        };
        Ok(Self { pages: pages.with_malformed(), selection: selection.clone(), seen: 0 })
    }

    /// Looks at one more page, and gives up to `wanted` of its selected messages, perhaps none.
    /// Beside them come the [malformed](Self::is_malformed) ones that may be selected.
    ///
    /// It gives `None` at the end. To go on after a full answer, start anew past its last message.
    pub async fn next(&mut self, wanted: usize) -> Result<Option<Vec<ReceivedMessage>>, Error> {
        let size = if self.selection == Selection::default() { wanted } else { PAGE };
        let Some(page) = self.pages.next(size).await? else {
            return Ok(None);
        };
        self.seen += page.len();
        let (mut selected, mut room) = (Vec::new(), wanted);
        for message in page {
            if room == 0 {
                break;
            } else if self.is_malformed(&message) {
                selected.extend(self.selection.may_include(&message).then_some(message));
            } else if self.selection.includes(&message) {
                selected.push(message);
                room -= 1;
            }
        }
        Ok(Some(selected))
    }

    /// Whether a message of the last page is only what can be read of a malformed one.
    pub fn is_malformed(&self, message: &ReceivedMessage) -> bool {
        self.pages.is_malformed(message)
    }

    /// How many messages it has looked at.
    pub fn seen(&self) -> usize {
        self.seen
    }
}

/// How a message can be received.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    /// In its turn.
    Active,
    /// By its sequence number.
    Deferred,
    /// Not before it is due.
    Scheduled,
}

impl Availability {
    /// That of a message which was peeked at.
    pub fn of(message: &ReceivedMessage) -> Self {
        match message.state() {
            MessageState::Deferred => Self::Deferred,
            _ if due_time(message).is_some() => Self::Scheduled,
            _ => Self::Active,
        }
    }
}

/// When a message comes due, if that is still ahead. Azure goes on calling it scheduled afterwards.
pub fn due_time(message: &ReceivedMessage) -> Option<SystemTime> {
    let time = message.scheduled_enqueue_time().filter(|&time| time > clock::now());
    time.filter(|_| message.state() == MessageState::Scheduled)
}

/// Refuses an entity that can't be received from. A peek at a topic would only find it empty.
pub async fn check_source(receiver: &Receiver) -> Result<(), Error> {
    match requires_sessions(receiver).await {
        Err(error) if error.kind() == ErrorKind::NotAllowed => Err(error),
        // A queue that is disabled for receivers, say, is still what its user took it for.
        _ => Ok(()),
    }
}

/// Asks for a session that nobody uses, which needs no more than the Listen right.
pub(crate) async fn requires_sessions(receiver: &Receiver) -> Result<bool, Error> {
    let source = receiver.entity();
    if source.is_dead_letter_queue() {
        return Ok(false);
    }
    match receiver.accept_session(clock::new_uuid().to_string()).await {
        Ok(session) => session.close().await,
        Err(error) if SessionMismatch::is(&error) => return Ok(false),
        Err(error) if error.kind() == ErrorKind::NotAllowed => {
            return Err(refusal(format!(
                "{source} holds no messages of its own, as it is a topic or forwards them; \
                 for a topic, give --topic and --subscription: {error}"
            )));
        }
        Err(error) => return Err(cannot(format_args!("receive from {source}"), &error)),
    }
    Ok(true)
}
