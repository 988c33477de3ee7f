//! The `servicebus` command, run as a process against an embedded broker.
#![cfg(unix)]

mod apply;
mod broker;
mod bulk;
mod dead_letters;
mod faults;
mod format;
mod harness;
mod help;
mod partitions;
mod peek;
mod receive;
mod replay;
mod run;
mod select;
mod send;
mod sign_in;
mod stats;
mod until_empty;
