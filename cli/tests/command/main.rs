//! The `servicebus` command, run as a process against an embedded broker.

mod format;
