//! The AMQP receive links of servicebus-processor.
