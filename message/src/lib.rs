//! Messages, property values and errors for servicebus-processor.
