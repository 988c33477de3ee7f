//! A call inside the user's [unit of work](crate::unit_of_work).

use std::{sync::Arc, time::Duration};

use servicebus_message::BoxError;
use servicebus_settlement::Advice;
use servicebus_tracing_glue::TraceContext;
use tokio::time::{Instant, timeout};

use super::{
    Job, Part,
    batch::{self, Member},
    call::{Cancelled, uncalled},
    turn::{Stage, Turn},
};
use crate::{
    control::SharedError,
    delivery::{Effects, with_blame},
    handler::catching,
    send::{Outgoing, identify},
    unit_of_work::{self, Claim, Input, UnitOfWork, Work},
};

/// Another job may have used up a tower service's readiness during the claim. Past this, the job
/// rolls back and waits anew, since whoever has the service's permit may need the connection.
const SERVICE_PATIENCE: Duration = Duration::from_millis(100);

impl Job<'_> {
    /// Where it returns without a commit, the work is rolled back. Messages that are left uncalled
    /// then go on without those that were in their way.
    pub(super) async fn call_in_work(&self, store: &dyn UnitOfWork, part: &mut Part) {
        if let Err(error) = self.catch_up(store, part).await {
            return self.fail(part, error, false);
        }
        let inputs: Vec<Input> = uncalled(part).filter_map(|turn| turn.input()).collect();
        let (work, claims) = match self.unless_lost(store.begin(&inputs), part).await {
            Ok((work, claims)) if claims.len() == inputs.len() => (work, claims),
            Ok(_) => {
                let error =
                    BoxError::from("the unit of work did not give one claim for each input");
                return self.fail(part, error.into(), false);
            }
            Err(error) => return self.fail(part, error, inputs.len() > 1),
        };
        if self.is_in_order() && claims.iter().any(|claim| !matches!(claim, Claim::First)) {
            // The session's last holder may have committed just now.
            drop(work);
            part.iter().for_each(|turn| turn.held.link.doubt_state());
            return match self.catch_up(store, part).await {
                Ok(()) => follow_claims(part, claims),
                Err(error) => self.fail(part, error, false),
            };
        }
        follow_claims(part, claims);
        let firsts: Vec<usize> = (0..part.len()).filter(|at| part[*at].is_uncalled()).collect();
        if firsts.is_empty() {
            return;
        }
        let ready = timeout(SERVICE_PATIENCE, self.ready(part)).await.ok().flatten();
        let Some((handler, now)) = ready.filter(|_| uncalled(part).count() == firsts.len()) else {
            return;
        };
        self.call_handler(handler, part, Some(&work), now).await;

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
        for &at in &firsts {
            match (&committed, &part[at].stage) {
                (Some(Ok(())), _) => part[at].is_committed = true,
                (_, Stage::Succeeded) => part[at].forget_result(),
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
            for turn in part.iter().filter(|turn| turn.effects.state.is_some()) {
                // The session's next holder may have gone on without this state.
                turn.held.link.loss().map_or(Ok(()), Err)?;
                turn.held.link.doubt_state();
            }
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

    /// After committed work whose completion was not applied. Its message may now die, and then the
    /// broker should have the session's state.
    pub(super) async fn store_state(&self, part: &mut Part) {
        let Some(store) = &self.user_code.unit_of_work else { return };
        let Some(step) = part.iter().find(|turn| turn.is_ours()) else { return };
        let Err(error) = catching(step.held.link.catch_up(&**store)).await else { return };
        // Such a failure costs no attempt.
        if matches!(Advice::of(&*error), Some(Advice::BrokersFault | Advice::Throttled(_))) {
            let error = SharedError::from(error);
            for turn in part.iter_mut().filter(|turn| matches!(turn.stage, Stage::Failed(_))) {
                turn.stage = Stage::Failed(Arc::clone(&error));
            }
        }
    }

    async fn catch_up(&self, store: &dyn UnitOfWork, part: &Part) -> Result<(), SharedError> {
        match part.first().filter(|_| self.is_in_order()) {
            Some(step) => self.unless_lost(step.held.link.catch_up(store), part).await,
            None => Ok(()),
        }
    }

    async fn unless_lost<T>(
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

fn follow_claims(part: &mut Part, claims: Vec<Claim>) {
    uncalled(part).zip(claims).for_each(|(turn, claim)| turn.follow_claim(claim));
}

impl Turn {
    pub(super) fn input(&self) -> Option<Input> {
        let (consumer, message) = (self.held.consumer(), self.held.message.clone().ok()?);
        let entity_path = consumer.control.entity_path.clone();
        let session = self.held.link.session();
        Some(Input { message, entity_path, session, is_atomic: consumer.settling.atomic })
    }

    fn follow_claim(&mut self, claim: Claim) {
        self.is_committed = matches!(claim, Claim::Repeat(_));
        match claim {
            Claim::First => {}
            Claim::Repeat(sends) => {
                let sends =
                    sends.into_iter().map(|(to, message)| Outgoing { to, message, trace: None });
                (self.stage, self.effects) =
                    (Stage::Succeeded, Effects { sends: sends.collect(), state: None });
            }
            Claim::Refused(failure) => self.stage = Stage::Failed(Arc::new(failure)),
        }
    }
}
