//! The `servicebus` command, run as a process against an embedded broker.
#![cfg(unix)]

mod broker;
mod bulk;
mod faults;
mod format;
mod harness;
mod peek;
mod receive;
mod replay;
mod run;
mod select;
mod send;
