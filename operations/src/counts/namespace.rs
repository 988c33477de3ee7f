//! Counting a namespace. Each topic takes a request of its own, so many topics take seconds.

use std::cmp::Reverse;
use std::num::NonZeroU32;

use futures::{StreamExt, TryStreamExt, stream};
use servicebus_processor::admin::Admin;
use servicebus_processor::{Error, ErrorKind};

use super::{EntityStats, with_subscriptions};
use crate::pace::Pace;
use crate::{Event, Observer};

/// A request costs 10 of the 1,000 credits that a Standard namespace has in a second, and its
/// consumers need the rest.
pub(crate) const REQUESTS_A_SECOND: usize = 20;
/// The most entities that Service Bus lists for one request.
const PAGE: u64 = 100;

/// The queues, and then each topic with its subscriptions.
pub(super) async fn count(admin: &Admin, observer: &Observer) -> Result<Vec<EntityStats>, Error> {
    let (queues, topics) = tokio::try_join!(admin.queues(), admin.topics())?;
    let mut lines = Vec::from_iter(queues.iter().map(EntityStats::of_queue));
    let topics = Vec::from_iter(topics.iter().map(EntityStats::of_topic));
    observer.tell(Event::Counted([&lines[..], &topics[..]].concat()));

    let mut by_topic = vec![Vec::new(); topics.len()];
    let pace = &Pace::new(NonZeroU32::new(REQUESTS_A_SECOND as u32));
    let in_turn = |turn: Turn| async move {
        if turn.is_paced {
            pace.wait(requests_for(&turn.topic)).await;
        }
        match with_subscriptions(admin, turn.topic).await {
            // It has been deleted since it was listed.
            Err(error) if error.kind() == ErrorKind::EntityNotFound => Ok((turn.place, Vec::new())),
            counted => counted.map(|lines| (turn.place, lines)),
        }
    };
    let mut counted = stream::iter(turns(topics)).map(in_turn).buffer_unordered(REQUESTS_A_SECOND);
    while let Some((place, more)) = counted.try_next().await? {
        observer.tell(Event::Counted(more.iter().skip(1).cloned().collect()));
        by_topic[place] = more;
    }
    lines.extend(by_topic.into_iter().flatten());
    Ok(lines)
}

struct Turn {
    topic: EntityStats,
    /// Its place in the broker's list.
    place: usize,
    is_paced: bool,
}

/// The fullest topics go first, since any backlog or dead letter is there. A second's worth of
/// requests goes at once, so that a small namespace never waits.
fn turns(topics: Vec<EntityStats>) -> Vec<Turn> {
    let mut topics = Vec::from_iter(topics.into_iter().enumerate());
    topics.sort_by_key(|(_, topic)| Reverse(topic.details.as_ref().and_then(|it| it.bytes)));
    let mut requests = 0;
    let turn = |(place, topic): (usize, EntityStats)| {
        requests += requests_for(&topic);
        Turn { topic, place, is_paced: requests > REQUESTS_A_SECOND }
    };
    topics.into_iter().map(turn).collect()
}

fn requests_for(topic: &EntityStats) -> usize {
    1 + (topic.subscriptions / PAGE) as usize
}

#[cfg(test)]
mod tests {
    use super::super::{Details, EntityType};
    use super::*;

    #[test]
    fn the_fullest_topics_go_first_and_only_a_seconds_requests_go_at_once() {
        let topic = |(bytes, subscriptions)| EntityStats {
            subscriptions,
            details: Some(Details {
                transfers: 0,
                transfer_dead_letters: 0,
                bytes: Some(bytes),
                max_bytes: None,
                status: "active",
            }),
            ..EntityStats::new("events".into(), EntityType::Topic)
        };
        let turns = turns([(0, 2), (0, 2), (70, 1750), (900, 2)].map(topic).to_vec());
        let turns = Vec::from_iter(turns.iter().map(|turn| (turn.place, turn.is_paced)));
        assert_eq!(turns, [(3, false), (2, false), (0, false), (1, true)]);
    }
}
