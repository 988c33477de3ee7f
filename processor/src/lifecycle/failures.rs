//! What the lifecycle does about failures: it gathers the evidence, and opens and closes the circuit.

use servicebus_settlement::Evidence;
use tokio::time::Instant;

use super::{
    Action, Delivered, FailedMessages, Lifecycle, MessageKey,
    circuit::{Circuit, Situation},
    evidence::Tick,
    stall::Failing,
};

/// While so many are failing, none of them is taken to fail alone.
const MANY: usize = 5;

impl<M: Delivered> Lifecycle<M> {
    /// Takes note of messages that have failed, and gives the evidence on each.
    pub(crate) fn judge(&mut self, failed: FailedMessages, now: Instant) -> Vec<Evidence> {
        let FailedMessages { job, keys, beside_a_success, are_permanent } = failed;
        self.pass_time(now);
        self.stall.activity(if are_permanent { Failing::None } else { self.failing(&keys) }, now);
        if beside_a_success {
            let tick = self.records.tick();
            self.circuit.iter_mut().for_each(|circuit| circuit.succeeded(tick));
            self.succeeded(tick);
        }
        for &key in &keys {
            let record = self.records.failed(key, now);
            // Where one untried message came from, there may be more.
            self.shared.drain_found_nothing &= record.failures > 1;
            // A bad message that is abandoned comes straight back, before any other could succeed.
            let is_suspect = beside_a_success || record.was_own.contains(&true);
            let (has_parked, is_dry) = (!self.parking.is_empty(), self.is_dry());
            if let Some(circuit) = self.circuit.as_mut().filter(|_| !is_suspect) {
                circuit.failed(key, job, has_parked, is_dry, now);
            }
        }
        keys.iter().map(|&key| self.evidence(key)).collect()
    }

    /// A call that `began` at that tick has succeeded, and the broker has taken what followed.
    pub(super) fn succeeded(&mut self, began: Tick) {
        self.stall.end();
        self.records.succeeded(began);
        self.last_success = self.shared.now;
        self.circuit.iter_mut().for_each(Circuit::confirmed);
    }

    pub(super) fn evidence(&mut self, key: MessageKey) -> Evidence {
        let (now, is_circuit_open) = (self.shared.now, self.is_circuit_open());
        let Some(record) = self.records.recall(key, now) else {
            return Evidence { is_circuit_open, ..Evidence::default() };
        };
        let is_weighty = self.parking.len() >= MANY || self.flow().sessions().is_some();
        let is_in_grace = now < record.since.max(self.last_success) + self.flow().failures.grace;
        Evidence {
            others_succeeded: record.was_own[0],
            // Once others succeed again, one more call settles whose fault it was.
            more_is_at_stake: !self.is_dry()
                || is_weighty && is_in_grace
                || self.records.is_passed(&record),
            is_out_of_grace: !is_in_grace,
            is_circuit_open,
            failures: record.failures,
            own_failures: record.own_failures,
        }
    }

    /// Moves the circuit on, tells of an outage once, and says when to look again.
    pub(super) fn watch_failures(&mut self, now: Instant) -> Option<Instant> {
        if !self.records.is_empty() {
            self.records.sweep(self.parking.keys(), self.jobs.oldest_start().unwrap_or(now), now);
        }
        let situation = Situation {
            is_dry: self.is_dry(),
            has_work: !self.has_no_work(),
            room: self.parking.room_for_probes(),
        };
        let due = self.circuit.as_mut()?.advance(situation, now);
        if self.outage_is_told != self.is_circuit_open() {
            self.outage_is_told = self.is_circuit_open();
            let action = match self.outage_is_told {
                true => Action::CircuitOpened(self.stall.last_error().cloned()),
                false => Action::CircuitClosed,
            };
            self.shared.actions.push(action);
        }
        due
    }

    pub(super) fn is_circuit_open(&self) -> bool {
        self.circuit.as_ref().is_some_and(Circuit::is_open)
    }

    /// Whether the fate of a parked message turns on there being untried ones, and that is not known.
    pub(super) fn wonders_if_dry(&self) -> bool {
        let matters = self.is_circuit_open() || !self.flow().failures.has_policy;
        matters && !self.parking.is_empty() && !self.shared.drain_found_nothing
    }

    fn failing(&self, keys: &[MessageKey]) -> Failing {
        let failures = self.flow().failures;
        let has_default_back_off =
            !failures.has_policy && failures.trigger.is_some_and(|it| it.backs_off);
        match (keys, self.flow().sessions()) {
            (&[only], None) if has_default_back_off && self.settlements_pass => Failing::One(only),
            _ => Failing::Others,
        }
    }

    /// Sessions are asked for until the parking is full, so before that none is left untried.
    fn is_dry(&self) -> bool {
        match self.flow().sessions() {
            Some(_) => self.parking.has_room(),
            None => self.shared.drain_found_nothing,
        }
    }
}
