//! Deciding which operations the injected faults strike.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Action, Server};
use crate::clock::{Millis, millis};
use crate::condition::{Condition, Refusal};
use crate::entities::address::key_of;
use crate::fault::{Effect, Fault, Operation};

#[derive(Default)]
pub(super) struct Faults(Vec<Active>);

struct Active {
    id: u64,
    fault: Fault,
    hits: Arc<AtomicU64>,
    held: Vec<Action>,
}

/// What is to become of an operation.
pub(super) struct Interception {
    /// An error, if the operation is not to be carried out.
    pub permit: Result<(), Refusal>,
    pub reply: Reply,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reply {
    Now,
    After(Millis),
    Never,
}

impl Interception {
    const fn proceed(reply: Reply) -> Self {
        let permit = Ok(());
        Self { permit, reply }
    }

    fn refuse(condition: Condition, path: &str) -> Self {
        let refusal = match condition {
            Condition::NotFound => Refusal::not_found(path),
            Condition::ServerBusy => Refusal::throttled(),
            _ => condition.because(format!("Injected fault: {}.", condition.as_str())),
        };
        Self { permit: Err(refusal), reply: Reply::Now }
    }
}

impl Active {
    fn strikes(&mut self, operations: &[Operation], path: &str) -> bool {
        let fault = &mut self.fault;
        let is_elsewhere = |entity: &String| key_of(entity) != key_of(path);
        if !operations.contains(&fault.operation)
            || fault.entity.as_ref().is_some_and(is_elsewhere)
            || fault.times == Some(self.hits.load(Ordering::Relaxed))
        {
            return false;
        }
        if fault.skip > 0 {
            fault.skip -= 1;
            return false;
        }
        self.hits.fetch_add(1, Ordering::Relaxed);
        true
    }

    fn is_spent(&self) -> bool {
        self.held.is_empty() && self.fault.times == Some(self.hits.load(Ordering::Relaxed))
    }
}

impl Server {
    /// Gives the fault's id, and the count of its strikes.
    pub fn inject(&mut self, fault: Fault) -> (u64, Arc<AtomicU64>) {
        let (id, hits) = (self.next_id(), Arc::<AtomicU64>::default());
        if let Some(duration) = fault.lasting {
            let end = self.now() + millis(duration);
            self.at(end, move |server| server.clear_faults(Some(id)));
        }
        self.faults.0.retain(|active| !active.is_spent());
        self.faults.0.push(Active { id, fault, hits: hits.clone(), held: Vec::new() });
        (id, hits)
    }

    /// Ends one fault or all, and carries out the operations that they held.
    pub fn clear_faults(&mut self, only: Option<u64>) {
        let is_meant = |active: &mut Active| only.is_none_or(|id| id == active.id);
        let cleared: Vec<Active> = self.faults.0.extract_if(.., is_meant).collect();
        for action in cleared.into_iter().flat_map(|active| active.held) {
            action(self);
            self.dispatch();
        }
    }

    /// Carries out an operation now, later or never, as the oldest fault that matches decides.
    pub(super) fn intercept(
        &mut self,
        operations: &[Operation],
        path: &str,
        carry_out: impl FnOnce(&mut Self, Interception) + Send + 'static,
    ) {
        const UNHARMED: Interception = Interception::proceed(Reply::Now);
        let mut faults = self.faults.0.iter_mut();
        let striking = faults.find_map(|active| active.strikes(operations, path).then_some(active));
        let Some(active) = striking else {
            return carry_out(self, UNHARMED);
        };
        match active.fault.effect {
            Effect::Ignore => {}
            Effect::Refuse(condition) => carry_out(self, Interception::refuse(condition, path)),
            Effect::LoseReply => carry_out(self, Interception::proceed(Reply::Never)),
            Effect::DelayReply(by) => {
                carry_out(self, Interception::proceed(Reply::After(millis(by))))
            }
            Effect::Hold => active.held.push(Box::new(|server| carry_out(server, UNHARMED))),
            Effect::Delay(by) => {
                self.at(self.now() + millis(by), |server| carry_out(server, UNHARMED));
            }
        }
    }

    pub(super) fn reply(&mut self, when: Reply, send: impl FnOnce(&mut Self) + Send + 'static) {
        match when {
            Reply::Now => send(self),
            Reply::After(delay) => _ = self.at(self.now() + delay, send),
            Reply::Never => {}
        }
    }
}
