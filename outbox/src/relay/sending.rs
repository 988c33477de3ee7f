//! Sending a round's rows: as many as possible at once, and each session's in order.

use std::{collections::HashMap, mem};

use futures::future::{BoxFuture, join, join_all};
use parking_lot::Mutex;
use servicebus_message::{Entity, Error, ErrorKind};
use servicebus_processor::{Sender, ServiceBusClient};
use tokio::time::{Instant, timeout_at};

use super::table::Pending;

/// Each holds a link. Past this many, all are closed, and made again as they are needed.
const MAX_SENDERS: usize = 128;
/// A parcel this large fits one transfer, and the parcels of a round travel side by side.
const PARCEL_BYTES: usize = 192 << 10;
/// A partitioned entity takes a parcel's sessions one after another.
const PARCEL_RUNS: usize = 100;

/// Rows that have to arrive in this order: those of a session, or one row that has none.
type Run<'a> = Vec<&'a Pending>;

/// What became of a round's rows, by their ids.
#[derive(Default)]
pub(super) struct Fates {
    pub(super) sent: Vec<i64>,
    pub(super) refused: Vec<Refused>,
    /// They were not sent, since an earlier row of their session was not.
    pub(super) behind: Vec<i64>,
}

pub(super) struct Refused {
    pub(super) id: i64,
    /// Those before this one.
    pub(super) attempts: u32,
    pub(super) error: Error,
}

impl Fates {
    /// The first row of each run is refused, and the others are behind it.
    fn refusal(to: &Entity, runs: &[Run<'_>], error: Error) -> Self {
        let error = error.context(format_args!("sending to {:?}", to.path()));
        let mut fates = Self::default();
        for run in runs {
            let (id, attempts) = (run[0].id, run[0].attempts);
            fates.refused.push(Refused { id, attempts, error: error.clone() });
            fates.behind.extend(ids(&run[1..]));
        }
        fates
    }

    fn and(mut self, other: Self) -> Self {
        self.sent.extend(other.sent);
        self.refused.extend(other.refused);
        self.behind.extend(other.behind);
        self
    }
}

pub(super) struct Senders {
    pub(super) client: ServiceBusClient,
    cached: Mutex<HashMap<Entity, Destination>>,
}

struct Destination {
    sender: Sender,
    /// Whether a send has timed out, and none has been confirmed since.
    is_silent: bool,
}

impl Senders {
    pub(super) fn new(client: ServiceBusClient) -> Self {
        Self { client, cached: Mutex::default() }
    }

    /// A lane does not wait for a silent destination: it leaves those rows to the retries.
    pub(super) async fn send(&self, rows: &[Pending], deadline: Instant, is_retry: bool) -> Fates {
        let sends = parcels(rows).into_iter().map(|(to, runs)| async move {
            if !is_retry && self.cached.lock().get(to).is_some_and(|it| it.is_silent) {
                return Fates::refusal(to, &runs, silence());
            }
            let fates = deliver(&self.sender(to), runs, deadline).await;
            if let Some(Destination { is_silent, .. }) = self.cached.lock().get_mut(to) {
                let timed_out =
                    fates.refused.iter().any(|it| it.error.kind() == ErrorKind::Timeout);
                *is_silent = fates.sent.is_empty() && (*is_silent || timed_out);
            }
            fates
        });
        join_all(sends).await.into_iter().fold(Fates::default(), Fates::and)
    }

    fn sender(&self, to: &Entity) -> Sender {
        let mut cached = self.cached.lock();
        if cached.len() >= MAX_SENDERS && !cached.contains_key(to) {
            cached.clear();
        }
        let new = || Destination { sender: self.client.sender(to), is_silent: false };
        cached.entry(to.clone()).or_insert_with(new).sender.clone()
    }
}

/// Packs whole runs, for one destination each.
fn parcels(rows: &[Pending]) -> Vec<(&Entity, Vec<Run<'_>>)> {
    let (mut runs, mut of_session) = (Vec::<Run>::new(), HashMap::new());
    for row in rows {
        let new = runs.len();
        match row.session_hash.map_or(new, |hash| *of_session.entry(hash).or_insert(new)) {
            index if index == new => runs.push(vec![row]),
            index => runs[index].push(row),
        }
    }
    let mut parcels = Vec::new();
    let mut filling: HashMap<&Entity, (Vec<Run>, usize)> = HashMap::new();
    for run in runs {
        let (to, size) = (&run[0].to, run.iter().map(|row| row.size).sum::<usize>());
        let (parcel, bytes) = filling.entry(to).or_default();
        if !parcel.is_empty() && (*bytes + size > PARCEL_BYTES || parcel.len() == PARCEL_RUNS) {
            parcels.push((to, mem::take(parcel)));
            *bytes = 0;
        }
        parcel.push(run);
        *bytes += size;
    }
    parcels.extend(filling.into_iter().map(|(to, (parcel, _))| (to, parcel)));
    parcels
}

/// Sends `runs` together. If that fails for what may be one message's fault, it tries each half.
fn deliver<'a>(
    sender: &'a Sender,
    mut runs: Vec<Run<'a>>,
    deadline: Instant,
) -> BoxFuture<'a, Fates> {
    Box::pin(async move {
        let rows = runs.concat();
        let Err(error) = send_all(sender, &rows, deadline).await else {
            return Fates { sent: ids(&rows), ..Fates::default() };
        };
        let sent = Vec::from_iter(error.sent().iter().map(|position| rows[*position].id));
        runs.iter_mut().for_each(|run| run.retain(|row| !sent.contains(&row.id)));
        runs.retain(|run| !run.is_empty());
        let mut fates = Fates { sent, ..Fates::default() };

        let may_be_one_of_several = rows.len() > 1 && !is_about_destination(&error);
        match &mut runs[..] {
            [run] if may_be_one_of_several => {
                let later = run.split_off(run.len().div_ceil(2));
                fates = fates.and(deliver(sender, runs, deadline).await);
                if !fates.refused.is_empty() || later.is_empty() {
                    fates.behind.extend(ids(&later));
                    return fates;
                }
                fates.and(deliver(sender, vec![later], deadline).await)
            }
            [_, _, ..] if may_be_one_of_several => {
                let half = runs.split_off(runs.len() / 2);
                let halves = join(deliver(sender, runs, deadline), deliver(sender, half, deadline));
                let (first, second) = halves.await;
                fates.and(first).and(second)
            }
            _ => fates.and(Fates::refusal(sender.entity(), &runs, error)),
        }
    })
}

async fn send_all(sender: &Sender, rows: &[&Pending], deadline: Instant) -> Result<(), Error> {
    let messages = rows.iter().map(|row| row.message.clone()).collect::<Result<Vec<_>, _>>()?;
    timeout_at(deadline, sender.send_all(messages)).await.map_err(|_| silence())?
}

fn silence() -> Error {
    Error::new(ErrorKind::Timeout, "the broker did not confirm it in time")
}

fn is_about_destination(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        EntityNotFound
            | EntityDisabled
            | Unauthorized
            | Busy
            | Timeout
            | Connection
            | OutcomeUnknown
            | Closed
    )
}

fn ids(rows: &[&Pending]) -> Vec<i64> {
    rows.iter().map(|row| row.id).collect()
}
