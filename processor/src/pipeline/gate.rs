//! One tower service, shared by all jobs, whose readiness steers credit.
//!
//! The service need not be `Clone`, and a clone might not be ready, so jobs take turns to call it.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use servicebus_message::BoxError;
use tokio::{
    sync::{Mutex, Notify},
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

impl Gate {
    pub(super) fn new(service: HandlerService) -> Self {
        Self {
            service: Mutex::new(service),
            became_unready: Notify::new(),
        }
    }

    /// Waits until the service is ready, and calls it.
    pub(super) async fn call(&self, job: JobId, context: MessageContext) -> Result<Call, BoxError> {
        let pipeline = Arc::clone(context.held.pipeline());
        let mut service = self.service.lock().await;
        let called = async {
            service.ready().await?;
            match context.held.loss() {
                Some(loss) => Err(loss.into()),
                None => Ok(service.call(context)),
            }
        };
        let call = catching(called).await;
        let probe = async { Ok(service.poll_ready(&mut Context::from_waker(Waker::noop()))) };
        let ready = matches!(catching(probe).await, Ok(Poll::Ready(Ok(()))));
        pipeline.tell(Event::ServiceCalled { job, ready });
        if !ready {
            self.became_unready.notify_one();
        }
        call
    }

    /// Tells the lifecycle each time the service becomes ready. One that fails is asked again, once
    /// every monitor interval, while the messages stay on the broker.
    pub(super) async fn watch(&self, pipeline: &Arc<Pipeline>) {
        loop {
            let ready = catching(async {
                let mut service = self.service.lock().await;
                service.ready().await?;
                pipeline.tell(Event::ServiceReady);
                Ok(())
            });
            match ready.await {
                Ok(()) => self.became_unready.notified().await,
                Err(error) => {
                    pipeline.report(ErrorContext::new(pipeline, ErrorSource::Handler, error));
                    sleep(pipeline.options.monitor_interval).await;
                }
            }
        }
    }
}
