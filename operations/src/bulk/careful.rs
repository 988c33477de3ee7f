//! A careful replay: copies go in waves, and each wave is watched until it is handled or dead.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use humantime::format_duration;
use parking_lot::Mutex;
use servicebus_processor::{Entity, Error, ErrorKind, Message, ReceivedMessage, Receiver};
use servicebus_topology::target_name;
use tokio::time::{Instant, sleep};

use super::extent::Extent;
use super::job::Action;
use super::plan::Context;
use super::tally::Tally;
use crate::route::End;
use crate::{Event, Observer};

/// Each wave is twice the last, up to this, which bounds how many can die before it stops.
const LARGEST_WAVE: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Each peek is billed, so they grow rarer.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub struct Watch {
    /// Where copies wait for their consumers.
    live: Vec<Place>,
    /// Where they go if they die.
    dead: Vec<Place>,
    patience: Duration,
    observer: Observer,
    hasher: RandomState,
    waves: Mutex<Waves>,
}

/// An entity, and what it held before the first copy was sent.
struct Place {
    receiver: Receiver,
    before: Extent,
}

struct Waves {
    size: usize,
    sent_in_this: usize,
    /// The hashed original ids of all copies. A rescheduled retry of one has the same.
    sent: HashSet<u64>,
}

impl Watch {
    /// `None` unless the job is a careful replay.
    pub async fn start(context: &Context) -> Result<Option<Self>, Error> {
        let (Action::Replay { careful: Some(patience), .. }, Some(target)) =
            (&context.job.action, &context.target)
        else {
            return Ok(None);
        };
        let to = target.sender.entity();
        let (live, dead): (Vec<_>, Vec<_>) = match &target.route {
            Ok(route) => route.ends.iter().map(|end| (end.entity.clone(), grave(end))).unzip(),
            Err(_) => (vec![to.clone()], vec![to.clone().dead_letter_queue()]),
        };
        Ok(Some(Self {
            live: Place::all(context, live).await?,
            dead: Place::all(context, dead).await?,
            patience: *patience,
            observer: context.observer.clone(),
            hasher: RandomState::new(),
            waves: Mutex::new(Waves { size: 1, sent_in_this: 0, sent: HashSet::new() }),
        }))
    }

    /// How many more copies this wave takes.
    pub fn room(&self) -> usize {
        let waves = self.waves.lock();
        waves.size.saturating_sub(waves.sent_in_this)
    }

    pub fn add(&self, original: &ReceivedMessage, copy: &Message) {
        let id = original.original_message_id().or(copy.message_id());
        let mut waves = self.waves.lock();
        waves.sent.insert(self.hasher.hash_one(id));
        waves.sent_in_this += 1;
    }

    /// Waits until no copy is left alive, tells `tally` how many died, and begins the next wave.
    pub async fn settle(&self, tally: &Tally) -> Result<(), Error> {
        let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
        self.observer.tell(Event::Watching);
        let waiting = loop {
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            match self.first_alive().await? {
                Some(_) if started.elapsed() < self.patience => {}
                waiting => break waiting,
            }
        };
        // A copy goes from the living to the dead, so looking in that order can't miss it.
        let mut dead = 0;
        for place in &self.dead {
            dead += self.count_in(place, usize::MAX).await?;
        }
        tally.came_back(dead);
        if let Some(entity) = waiting {
            let patience = format_duration(self.patience);
            let text =
                format!("a copy still waits in {entity} after {patience}; is its consumer up?");
            return Err(Error::new(ErrorKind::Timeout, text));
        }
        let mut waves = self.waves.lock();
        (waves.size, waves.sent_in_this) = (LARGEST_WAVE.min(waves.size * 2), 0);
        Ok(())
    }

    async fn first_alive(&self) -> Result<Option<&Entity>, Error> {
        for place in &self.live {
            if self.count_in(place, 1).await? > 0 {
                return Ok(Some(place.receiver.entity()));
            }
        }
        Ok(None)
    }

    /// How many copies are in `place`. It stops looking once it has found `enough`.
    async fn count_in(&self, place: &Place, enough: usize) -> Result<usize, Error> {
        let (mut pages, mut count) = (place.before.pages_beyond(&place.receiver), 0);
        while count < enough
            && let Some(page) = pages.next(usize::MAX).await?
        {
            let hashes = page.iter().map(|it| self.hasher.hash_one(it.original_message_id()));
            let waves = self.waves.lock();
            count += hashes.filter(|hash| waves.sent.contains(hash)).count();
        }
        Ok(count)
    }
}

impl Place {
    async fn all(context: &Context, entities: Vec<Entity>) -> Result<Vec<Self>, Error> {
        let mut places = Vec::new();
        for entity in HashSet::<_>::from_iter(entities) {
            let receiver = context.client.receiver(entity);
            places.push(Self { before: Extent::find(&receiver).await?, receiver });
        }
        Ok(places)
    }
}

fn grave(end: &End) -> Entity {
    match &end.settings.forward_dead_letters_to {
        Some(target) => Entity::queue(target_name(target)),
        None => end.entity.clone().dead_letter_queue(),
    }
}
