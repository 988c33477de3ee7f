//! Run async handlers over Azure Service Bus queues, subscriptions and sessions.
