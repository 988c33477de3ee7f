//! The AMQP connection of servicebus-processor.
