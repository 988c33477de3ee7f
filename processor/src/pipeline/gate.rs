//! One tower service, shared by all jobs, whose readiness steers credit.
//!
//! The service need not be `Clone`, and a clone might not be ready, so jobs take turns to call it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    task::{Context, Poll, Waker},
};

use tokio::{
    sync::{Mutex, MutexGuard, Notify},
    time::sleep,
};
use tower::{Service, ServiceExt};

use super::{Pipeline, user_code::catching};
use crate::{
    ErrorContext, ErrorSource, HandlerService, MessageContext,
    handler::Call,
    lifecycle::{Event, JobId},
};

pub(super) struct Gate {
    service: Mutex<HandlerService>,
    became_unready: Notify,
}

/// The service, ready for one call.
pub(super) struct Turn<'a> {
    service: MutexGuard<'a, HandlerService>,
    became_unready: &'a Notify,
}

impl Gate {
    pub(super) fn new(service: HandlerService) -> Self {
        Self { service: Mutex::new(service), became_unready: Notify::new() }
    }

    /// A failure of readiness is no fault of any message, so it is only reported, and the service is
    /// asked again once every monitor interval.
    pub(super) async fn turn(&self, pipeline: &Arc<Pipeline>) -> Turn<'_> {
        let mut service = self.service.lock().await;
        while let Err(error) = catching(async { service.ready().await.map(drop) }).await {
            pipeline.report(ErrorContext::new(pipeline, ErrorSource::Handler, error));
            sleep(pipeline.options.monitor_interval).await;
        }
        Turn { service, became_unready: &self.became_unready }
    }

    /// Tells the lifecycle each time the service becomes ready.
    pub(super) async fn watch(&self, pipeline: &Arc<Pipeline>) {
        loop {
            let turn = self.turn(pipeline).await;
            pipeline.tell(Event::ServiceReady);
            drop(turn);
            self.became_unready.notified().await;
        }
    }
}

impl Turn<'_> {
    pub(super) fn call(mut self, job: JobId, context: &MessageContext) -> Call {
        let call = self.service.call(context.clone());
        let ask = || self.service.poll_ready(&mut Context::from_waker(Waker::noop()));
        let ready = matches!(catch_unwind(AssertUnwindSafe(ask)), Ok(Poll::Ready(Ok(()))));
        context.held.pipeline().tell(Event::ServiceCalled { job, ready });
        if !ready {
            self.became_unready.notify_one();
        }
        call
    }
}
