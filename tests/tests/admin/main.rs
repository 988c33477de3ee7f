//! Administration against the broker, in virtual time.

mod rule_manager;
