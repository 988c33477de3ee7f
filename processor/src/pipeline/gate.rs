//! One tower service, shared by all jobs, whose readiness steers credit.
//!
//! The service need not be `Clone`, and a clone might not be ready, so jobs take turns to call it.
//! Only a job asks whether it is ready: asking reserves capacity, which other processors may share.

use std::{pin::pin, sync::Arc};

use futures::poll;
use tokio::{
    sync::{Mutex, MutexGuard},
    time::sleep,
};
use tower::{Service, ServiceExt};

use super::{Pipeline, user_code::catching};
use crate::{
    ErrorContext, ErrorSource, HandlerService,
    handler::{Batch, Call},
    lifecycle::{Event, JobId},
};

pub(super) struct Gate(Mutex<HandlerService<Batch>>);

/// The service, ready for one call.
pub(super) struct Turn<'a> {
    service: MutexGuard<'a, HandlerService<Batch>>,
    at_once: bool,
}

impl Gate {
    pub(super) fn new(service: HandlerService<Batch>) -> Self {
        Self(Mutex::new(service))
    }

    pub(super) async fn turn(&self, pipeline: &Arc<Pipeline>) -> Turn<'_> {
        let mut service = self.0.lock().await;
        let at_once = {
            let mut ready = pin!(until_ready(&mut service, pipeline));
            let at_once = poll!(&mut ready).is_ready();
            if !at_once {
                pipeline.tell(Event::ServiceBusy);
                ready.await;
            }
            at_once
        };
        Turn { service, at_once }
    }
}

impl Turn<'_> {
    pub(super) fn call(mut self, pipeline: &Pipeline, job: JobId, contexts: Batch) -> Call {
        pipeline.tell(Event::ServiceCalled { job, at_once: self.at_once });
        self.service.call(contexts)
    }
}

/// A failure of readiness is no fault of any message, so it is only reported, and the service is
/// asked again once every monitor interval.
async fn until_ready(service: &mut HandlerService<Batch>, pipeline: &Arc<Pipeline>) {
    while let Err(error) = catching(async { service.ready().await.map(drop) }).await {
        pipeline.report(ErrorContext::new(pipeline, ErrorSource::Handler, error));
        sleep(pipeline.options.monitor_interval).await;
    }
}
