//! The AMQP send links of servicebus-processor.
