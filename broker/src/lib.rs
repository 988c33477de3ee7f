//! An embedded Azure Service Bus broker for development and tests.
