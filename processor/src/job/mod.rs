//! The messages that have one slot, from dispatch until the broker has answered their settlements.
//!
//! ```text
//! call ─► decide ─► conclude ─► Fate
//!            ▲          │ not applied
//!            └──────────┘
//! ```
//!
//! A job makes one attempt on each message. One that has to wait goes back to the lifecycle, and
//! comes again in another job. A [`batch`] may go through the steps in parts.

mod batch;
mod call;
mod conclude;
mod decide;
mod turn;
mod work;

use std::pin::pin;

use futures::future::join_all;
use servicebus_message::ErrorKind;
use servicebus_settlement::{Ending, Holder, Now};
use servicebus_tracing_glue::ProcessSpan;

use crate::{
    config::Form,
    delivery::{Consumer, Held},
    handler::UserCode,
    lifecycle::{self, Event, JobEnd, JobId, Messages},
};
use turn::Turn;

/// Messages that take the next step together.
type Part = Messages<Turn>;

struct Job<'a> {
    id: JobId,
    user_code: &'a UserCode,
    consumer: &'a Consumer,
    /// Missing if no handler is to be called.
    span: Option<ProcessSpan>,
    /// The parts of a batch that are yet to go on, the next one last.
    later: Vec<Part>,
    /// Whether the later parts have to wait: for an earlier message of their session, which `record`
    /// finds, or for the circuit to close, which `decide_failures` does.
    is_blocked: bool,
    /// Whether a part has succeeded since the last failure was judged.
    has_new_success: bool,
    /// Whether a message waits for a retry in place, which continues the span.
    span_goes_on: bool,
    end: JobEnd<Held>,
}

pub(crate) async fn run(user_code: &UserCode, job: lifecycle::Job<Held>) -> JobEnd<Held> {
    let lifecycle::Job { id, messages, kind } = job;
    let mut now = Now::read();
    if messages.iter().any(|held| held.lock_is_in_doubt(now)) {
        Box::pin(join_all(messages.iter().map(|held| held.verify_lock()))).await;
        now = Now::read();
    }
    let mut turns = Part::new();
    for held in messages {
        turns.push(Turn::admit(held, &kind, turns.len(), now.instant));
    }
    let span = start_span(user_code, &mut turns);
    let trace = span.as_ref().filter(|span| !span.is_idle()).map(|span| span.context().clone());
    let mut job = Job {
        id,
        user_code,
        consumer: &user_code.consumer,
        span,
        later: Vec::new(),
        is_blocked: false,
        has_new_success: false,
        span_goes_on: false,
        end: JobEnd::default(),
    };
    {
        // It is pinned here because, passed by value, it would be stored twice in the task.
        let steps = pin!(job.run(&mut turns));
        let steps = user_code.consumer.control.calling(steps);
        match &trace {
            Some(trace) => trace.scope(steps).await,
            None => steps.await,
        }
    }
    job.finish()
}

impl Job<'_> {
    async fn run(&mut self, part: &mut Part) {
        let mut has_concluded = false;
        loop {
            self.divide(part);
            if part.iter().any(Turn::is_uncalled) {
                if has_concluded {
                    self.consumer.mailbox.tell(Event::CallingAgain(self.id));
                }
                self.call(part).await;
                continue;
            }
            self.decide(part).await;
            self.conclude(part).await;
            has_concluded = true;
            // What was not applied is left in the part, as failed.
            if part.is_empty() {
                let Some(next) = self.later.pop() else { return };
                *part = next;
                part.iter_mut().filter(|_| self.is_blocked).for_each(Turn::stay_behind);
            }
        }
    }

    /// Leaves in `part` the messages that go on together now, and keeps the others for later.
    fn divide(&mut self, part: &mut Part) {
        if self.user_code.calls.form != Form::Single {
            let rules = batch::Rules {
                in_order: self.is_in_order(),
                atomic: self.consumer.settling.atomic,
            };
            let mut parts =
                batch::divide(part.drain(..).collect(), rules).into_iter().map(Part::from_vec);
            part.extend(parts.next().into_iter().flatten());
            for later in parts.rev() {
                later.iter().for_each(|turn| turn.held.keep_renewing());
                self.later.push(later);
            }
        }
    }

    /// Whether no message may pass another.
    fn is_in_order(&self) -> bool {
        self.consumer.holder() == Holder::SessionLock
    }

    /// The drain timeout has ended the user code of these messages.
    fn cut_off(&self, part: &mut Part) {
        for turn in part.iter_mut().filter(|turn| !turn.is_decided()) {
            turn.is_cut_off = true;
            turn.decide(Ending::CutOff);
        }
        self.span.iter().for_each(|span| {
            span.fail(ErrorKind::Closed.as_str(), &"cut off at the drain timeout")
        });
    }

    fn finish(self) -> JobEnd<Held> {
        self.span.iter().filter(|_| !self.span_goes_on).for_each(ProcessSpan::end);
        self.end
    }
}

fn start_span(user_code: &UserCode, turns: &mut [Turn]) -> Option<ProcessSpan> {
    let kept = turns.iter_mut().filter_map(|turn| turn.history.as_mut()?.span.take()).last();
    let to_call = turns.iter().filter(|turn| turn.is_uncalled());
    let to_call = to_call.filter_map(|turn| turn.held.message.as_ref().ok());
    let telemetry = &user_code.consumer.telemetry;
    kept.or_else(|| match (to_call.clone().next()?, user_code.calls.form) {
        (only, Form::Single) => Some(telemetry.process(only)),
        (_, Form::Batch { .. }) => Some(telemetry.process_batch(to_call)),
    })
}
