//! Runnable examples of servicebus-processor.
