//! The servicebus command.
