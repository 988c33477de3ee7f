//! A call inside the user's [unit of work](crate::unit_of_work).

use std::sync::Arc;

use bytes::Bytes;
use servicebus_message::BoxError;
use servicebus_settlement::Advice;
use servicebus_tracing_glue::TraceContext;
use tokio::time::Instant;

use super::{
    Job, Part,
    batch::{self, Member},
    call::{Cancelled, uncalled},
    turn::{Stage, Turn},
};
use crate::{
    control::SharedError,
    delivery::{Effects, with_blame},
    handler::{Ready, catching},
    send::{Outgoing, identify},
    unit_of_work::{self, Claim, Input, UnitOfWork, Work},
};

impl Job<'_> {
    /// Where it returns without a commit, the work is rolled back. Messages that are left uncalled
    /// then go on without those that were in their way.
    pub(super) async fn call_in_work(
        &self,
        store: &dyn UnitOfWork,
        handler: Ready<'_>,
        part: &mut Part,
    ) {
        let inputs: Vec<Input> = uncalled(part).filter_map(|turn| turn.input()).collect();
        let (work, claims) = match self.in_store(store.begin(&inputs), part).await {
            Ok((work, claims)) if claims.len() == inputs.len() => (work, claims),
            Ok(_) => {
                let error =
                    BoxError::from("the unit of work did not give one claim for each input");
                return self.fail(part, error.into(), false);
            }
            Err(error) => return self.fail(part, error, inputs.len() > 1),
        };
        uncalled(part).zip(claims).for_each(|(turn, claim)| turn.follow_claim(claim));
        let firsts: Vec<usize> = (0..part.len()).filter(|at| part[*at].is_uncalled()).collect();
        if firsts.is_empty() || self.is_in_order() && firsts.len() < inputs.len() {
            return;
        }
        self.call_handler(handler, part, Some(&work), Instant::now()).await;

        let all_succeeded = firsts.iter().all(|at| matches!(part[*at].stage, Stage::Succeeded));
        if all_succeeded
            && self.is_in_order()
            && self.consumer.settling.atomic
            && !batch::fits_transaction(part)
        {
            // The batch is cut to fit, and each part is called again.
            return;
        }
        let committed = match all_succeeded {
            true => Some(self.commit(&*work, part, &firsts).await),
            false => None,
        };
        for &turn in &firsts {
            match (&committed, &part[turn].stage) {
                (Some(Ok(())), _) => part[turn].is_committed = true,
                (_, Stage::Succeeded) => part[turn].forget_result(),
                _ => {}
            }
        }
        if let Some(Err(error)) = committed {
            self.fail(part, error, firsts.len() > 1);
        }
    }

    /// An output that cannot be sent has to fail the attempt while that can still be rolled back.
    async fn commit(
        &self,
        work: &dyn Work,
        part: &mut Part,
        firsts: &[usize],
    ) -> Result<(), SharedError> {
        let stored: Vec<_> = firsts.iter().map(|at| self.seal(&mut part[*at].effects)).collect();
        let sends = firsts.iter().flat_map(|at| part[*at].effects.sends.iter().cloned()).collect();
        let storing = async {
            self.consumer.output.rehearse(sends).await.map_err(with_blame)?;
            work.commit(&stored).await
        };
        part.iter().for_each(|turn| turn.held.keep_renewing());
        catching(storing).await.map_err(SharedError::from)
    }

    /// Gives each output its id and its trace context now, so that a repeat sends the same.
    fn seal(&self, effects: &mut Effects) -> unit_of_work::Effects {
        for Outgoing { message, trace, .. } in &mut effects.sends {
            let trace = trace.take().unwrap_or_else(TraceContext::current);
            trace.in_scope(|| identify(&self.consumer.telemetry, message));
        }
        let sends = effects.sends.iter().map(|it| (it.to.clone(), it.message.clone())).collect();
        unit_of_work::Effects { sends, session_state: effects.state.clone() }
    }

    async fn in_store<T>(
        &self,
        call: impl Future<Output = Result<T, BoxError>>,
        part: &Part,
    ) -> Result<T, SharedError> {
        match self.unless_cancelled(catching(call), part, Instant::now()).await {
            Ok(result) => result.map_err(SharedError::from),
            Err(Cancelled(cause)) => Err(Arc::new(cause)),
        }
    }
}

/// The session's state, if committed work has changed it.
pub(super) fn committed_state(part: &Part) -> Option<Option<Bytes>> {
    part.iter().rev().filter(|turn| turn.is_committed).find_map(|turn| turn.effects.state.clone())
}

/// Stores the state of committed work whose completion was not applied. Its message may now die, at
/// the broker's hand too, and the session's next step has to find what the database holds.
pub(super) async fn store_state(part: &mut Part, state: Option<Bytes>) {
    let Some(first) = part.iter().find(|turn| turn.is_ours()) else { return };
    let Err(error) = first.held.link.set_session_state(state).await else { return };
    // If the broker is at fault, this failure costs no attempt, so no message dies without its state.
    let error = with_blame(error.context("storing the session's state"));
    if matches!(Advice::of(&error), Some(Advice::BrokersFault)) {
        let error: SharedError = Arc::new(error);
        for turn in part.iter_mut().filter(|turn| matches!(turn.stage, Stage::Failed(_))) {
            turn.stage = Stage::Failed(Arc::clone(&error));
        }
    }
}

impl Turn {
    pub(super) fn input(&self) -> Option<Input> {
        let (consumer, message) = (self.held.consumer(), self.held.message.clone().ok()?);
        let entity_path = consumer.control.entity_path.clone();
        Some(Input { message, entity_path, is_atomic: consumer.settling.atomic })
    }

    fn follow_claim(&mut self, claim: Claim) {
        self.is_committed = matches!(claim, Claim::Repeat(_));
        match claim {
            Claim::First => {}
            Claim::Repeat(unit_of_work::Effects { sends, session_state: state }) => {
                let sends =
                    sends.into_iter().map(|(to, message)| Outgoing { to, message, trace: None });
                (self.stage, self.effects) =
                    (Stage::Succeeded, Effects { sends: sends.collect(), state });
            }
            Claim::Refused(failure) => self.stage = Stage::Failed(Arc::new(failure)),
        }
    }
}
