//! A session's state, as the tap and the link's users share it.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;
use servicebus_message::Error;
use tokio_util::sync::CancellationToken;

use super::session::Session;
use crate::tap::Outbox;

pub(crate) struct Route {
    state: Mutex<State>,
    outbox: Arc<Outbox>,
    /// The link is closing or has ended.
    pub(super) unusable: CancellationToken,
    pub(super) ended: CancellationToken,
}

struct State {
    session: Session,
    is_in_outbox: bool,
}

impl Route {
    pub(super) fn new(session: Session, outbox: Arc<Outbox>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { session, is_in_outbox: false }),
            outbox,
            unusable: CancellationToken::new(),
            ended: CancellationToken::new(),
        })
    }

    /// Changes the session, and wakes whoever the change concerns.
    pub(crate) fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut Session) -> R) -> R {
        self.update_state(|state| change(&mut state.session))
    }

    pub(crate) fn write(self: &Arc<Self>, out: &mut Vec<u8>) {
        self.update_state(|state| {
            state.is_in_outbox = false;
            state.session.write(out);
        });
    }

    fn update_state<R>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if state.session.has_output() && !mem::replace(&mut state.is_in_outbox, true) {
            self.outbox.push(self);
        }
        if !state.session.is_usable() {
            self.unusable.cancel();
        }
        if state.session.has_ended() {
            self.ended.cancel();
        }
        result
    }

    pub(super) fn why_unusable(&self) -> Error {
        self.state.lock().session.why_unusable()
    }
}
