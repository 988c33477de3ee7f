//! What follows for each input from what the inbox holds. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use servicebus_message::{BoxError, clock};
use servicebus_processor::unit_of_work::{Claim, Input};
use servicebus_processor::{Bytes, Failure};

use super::identity::{Identity, body_hash};
use super::{Rules, work::Claimed};
use crate::stored;

/// The inputs of one call.
pub(super) struct Candidates(Vec<Result<Candidate, Failure>>);

struct Candidate {
    identity: Identity,
    body_hash: i64,
    is_too_old: bool,
    is_atomic: bool,
}

/// An inbox row to insert.
pub(super) struct Wanted {
    pub(super) key: [u8; 16],
    pub(super) body_hash: i64,
}

/// What the database said of the keys.
#[derive(Default)]
pub(super) struct Findings {
    /// Those that this transaction has inserted.
    pub(super) claimed: HashSet<Vec<u8>>,
    pub(super) known: HashMap<Vec<u8>, Known>,
}

pub(super) struct Known {
    pub(super) body_hash: i64,
    /// That of the input whose `effects` are stored, or empty if none are.
    pub(super) origin: Vec<u8>,
    pub(super) effects: Bytes,
}

impl Candidates {
    pub(super) fn new(inputs: &[Input], rules: &Rules) -> Self {
        let horizon = clock::now().checked_sub(rules.retention);
        let horizon = horizon.filter(|_| !rules.accepts_old_messages);
        let mut origins = HashSet::new();
        let candidate = |input: &Input| {
            let identity = Identity::of(input, rules).map_err(|why| dead("NoInboxKey", why))?;
            // Completing the second would delete the outputs that the first has yet to send.
            if !origins.insert(identity.origin) {
                return Err(later("another copy of this message is in the same batch"));
            }
            Ok(Candidate {
                identity,
                body_hash: body_hash(input.message()),
                is_too_old: identity.first_enqueued.zip(horizon).is_some_and(|(at, end)| at < end),
                is_atomic: input.is_atomic(),
            })
        };
        Self(inputs.iter().map(candidate).collect())
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().flatten().map(|candidate| &candidate.identity.key[..])
    }

    /// The inputs of one call have the same.
    pub(super) fn session(&self) -> Option<[u8; 16]> {
        self.0.iter().flatten().next()?.identity.session
    }

    pub(super) fn may_all_be_new(&self) -> bool {
        self.keys().next().is_some() && self.0.iter().flatten().all(|it| !it.is_too_old)
    }

    /// Each key once, and sorted, so that two batches can't deadlock.
    pub(super) fn to_claim(&self) -> Vec<Wanted> {
        let mut wanted = BTreeMap::new();
        for candidate in self.0.iter().flatten().filter(|it| !it.is_too_old) {
            wanted.entry(candidate.identity.key).or_insert(candidate.body_hash);
        }
        wanted.into_iter().map(|(key, body_hash)| Wanted { key, body_hash }).collect()
    }

    /// The claim of each input, and those that are first.
    pub(super) fn judge(self, mut findings: Findings) -> (Vec<Claim>, Vec<Claimed>) {
        let mut firsts = Vec::new();
        let claim = |candidate: Result<Candidate, Failure>| {
            let Candidate { identity, body_hash, is_too_old, is_atomic } = match candidate {
                Ok(candidate) => candidate,
                Err(failure) => return Claim::Refused(failure),
            };
            if !is_too_old && findings.claimed.remove(&identity.key[..]) {
                let known = Known { body_hash, origin: Vec::new(), effects: Bytes::new() };
                findings.known.insert(identity.key.into(), known);
                firsts.push(Claimed { identity, is_atomic });
                return Claim::First;
            }
            match findings.known.get(&identity.key[..]) {
                Some(known) => known.claim_of(&identity, body_hash),
                None if is_too_old => Claim::Refused(dead(
                    "TooOldForInbox",
                    "the message is older than the inbox's retention, so it may have been handled",
                )),
                None => Claim::Refused(later("the message's inbox row has just expired")),
            }
        };
        (self.0.into_iter().map(claim).collect(), firsts)
    }
}

impl Known {
    fn claim_of(&self, identity: &Identity, body_hash: i64) -> Claim {
        if body_hash != self.body_hash {
            let why = "a message with this key and another body has been handled";
            return Claim::Refused(dead("InboxKeyReused", why));
        }
        // The outputs leave with the input that stored them. A sender's duplicate can't tell whether
        // they have, so it is only completed.
        if self.origin != identity.origin {
            return Claim::Repeat(Vec::new());
        }
        match stored::decode(self.effects.clone()) {
            Ok(effects) => Claim::Repeat(effects.sends),
            Err(error) => Claim::Refused(dead("CommittedNotSent", error)),
        }
    }
}

fn dead(reason: &str, why: impl Into<BoxError>) -> Failure {
    Failure::permanent(why).with_reason(reason)
}

fn later(why: &str) -> Failure {
    Failure::retry_after(why, Duration::ZERO)
}
