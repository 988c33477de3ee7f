//! The latest counts of a namespace or an entity, and when to count again. It is given the time.

use std::collections::HashSet;
use std::time::{Duration, Instant, SystemTime};

use servicebus_operations::counts::{EntityStats, EntityType, Trends};
use servicebus_processor::{Entity, Error, ErrorKind};

const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// How much longer than the last one a count may take before the page is told.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watch {
    pub lines: Vec<EntityStats>,
    /// When the last whole count ended. Until there is one, `lines` grows with the first.
    pub counted_at: Option<SystemTime>,
    /// The topics whose subscriptions the first count has yet to reach.
    uncounted: HashSet<String>,
    fault: Option<Error>,
    trends: Trends,
    counting_since: Option<Instant>,
    due: Option<Instant>,
    last_took: Duration,
}

impl Watch {
    /// Tells whether the caller is to count now. However many tabs ask, one count runs at a time.
    pub fn begin(&mut self, now: Instant) -> bool {
        let is_due = self.counting_since.is_none() && self.due.is_none_or(|due| due <= now);
        if is_due {
            self.counting_since = Some(now);
        }
        is_due
    }

    pub fn add_early(&mut self, lines: Vec<EntityStats>) {
        if self.counted_at.is_some() {
            return;
        }
        for line in &lines {
            if line.subscriptions > 0 {
                self.uncounted.insert(line.entity.clone());
            } else if line.kind == EntityType::Subscription {
                self.uncounted.remove(Entity::from(&line.entity).name());
            }
        }
        self.lines.extend(lines);
    }

    pub fn end(
        &mut self,
        counted: Result<Vec<EntityStats>, Error>,
        now: Instant,
        wall: SystemTime,
    ) {
        let took = self.counting_since.take().map_or(Duration::ZERO, |since| now - since);
        let mut pause = SHORTEST_PAUSE;
        match counted {
            Ok(mut lines) => {
                self.trends.add(&mut lines, now, wall);
                (self.lines, self.counted_at, self.fault) = (lines, Some(wall), None);
                self.last_took = took;
                // A large namespace is left alone for two thirds of the time.
                pause = pause.max(2 * took);
            }
            Err(error) => {
                self.fault = Some(error);
                self.lines.retain(|_| self.counted_at.is_some());
            }
        }
        self.uncounted.clear();
        self.due = Some(now + pause);
    }

    pub fn is_counting(&self) -> bool {
        self.counting_since.is_some()
    }

    /// How many of a topic's subscriptions have no line yet.
    pub fn uncounted(&self, line: &EntityStats) -> u64 {
        if self.uncounted.contains(&line.entity) { line.subscriptions } else { 0 }
    }

    /// Why the counts are old or missing, if they are.
    pub fn trouble(&self, now: Instant) -> Option<Error> {
        let is_late = |since: Instant| now - since > self.last_took + PATIENCE;
        let is_filling_in = self.counted_at.is_none() && !self.lines.is_empty();
        let is_late = !is_filling_in && self.counting_since.is_some_and(is_late);
        let late = || {
            Error::new(ErrorKind::Timeout, "the namespace is slow to answer, or can't be reached")
        };
        self.fault.clone().or_else(|| is_late.then(late))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_count_that_gets_no_answer_is_called_late() {
        let (mut watch, start) = (Watch::default(), Instant::now());
        assert!(watch.begin(start) && !watch.begin(start + PATIENCE));
        assert!(watch.trouble(start + PATIENCE).is_none());
        let late = start + 2 * PATIENCE;
        assert_eq!(watch.trouble(late).map(|error| error.kind()), Some(ErrorKind::Timeout));
        watch.end(Ok(Vec::new()), late, SystemTime::UNIX_EPOCH);
        assert!(watch.trouble(late).is_none());
    }
}
