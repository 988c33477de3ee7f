//! Outcomes, settlement and lock renewal for servicebus-processor.
