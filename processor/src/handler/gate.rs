//! One tower service, shared by all jobs, whose readiness steers credit.
//!
//! The service need not be `Clone`, and a clone might not be ready, so jobs take turns to call it.
//! Only a job asks whether it is ready: asking reserves capacity, which other processors may share.

use std::{pin::pin, time::Duration};

use futures::poll;
use tokio::{
    sync::{Mutex, MutexGuard},
    time::sleep,
};
use tower::{Service, ServiceExt};

use super::{
    catching,
    forms::{Batch, Call, HandlerService},
};
use crate::{
    control::{ErrorContext, ErrorSource},
    delivery::{Consumer, Mailbox},
    lifecycle::{Event, JobId},
};

pub(super) struct Gate {
    service: Mutex<HandlerService<Batch>>,
    monitor_interval: Duration,
}

/// The service, ready for one call.
pub(crate) struct ReadyService<'a> {
    service: MutexGuard<'a, HandlerService<Batch>>,
    at_once: bool,
}

impl Gate {
    pub(super) fn new(service: HandlerService<Batch>, monitor_interval: Duration) -> Self {
        Self { service: Mutex::new(service), monitor_interval }
    }

    pub(super) async fn ready(&self, consumer: &Consumer) -> ReadyService<'_> {
        let mut service = self.service.lock().await;
        let at_once = {
            let mut ready = pin!(until_ready(&mut service, consumer, self.monitor_interval));
            let at_once = poll!(&mut ready).is_ready();
            if !at_once {
                consumer.mailbox.tell(Event::ServiceBusy);
                ready.await;
            }
            at_once
        };
        ReadyService { service, at_once }
    }
}

impl ReadyService<'_> {
    pub(super) fn call(mut self, mailbox: &Mailbox, job: JobId, contexts: Batch) -> Call {
        mailbox.tell(Event::ServiceCalled { job, at_once: self.at_once });
        self.service.call(contexts)
    }
}

/// A failure of readiness is no fault of any message, so it is only reported, and the service is
/// asked again once every monitor interval.
async fn until_ready(service: &mut HandlerService<Batch>, consumer: &Consumer, interval: Duration) {
    while let Err(error) = catching(async { service.ready().await.map(drop) }).await {
        let control = &consumer.control;
        control.report(ErrorContext::new(control, ErrorSource::Handler, error.into()));
        sleep(interval).await;
    }
}
