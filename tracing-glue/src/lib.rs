//! Traces and metrics for servicebus-processor.
