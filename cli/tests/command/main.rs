//! The `servicebus` command, run as a process against an embedded broker.
#![cfg(unix)]

mod apply;
mod broker;
mod bulk;
mod console;
mod copies;
mod dead_letters;
mod export;
mod faults;
mod format;
mod harness;
mod help;
mod malformed;
mod pace;
mod partitions;
mod peek;
mod random;
mod receive;
mod replay;
mod run;
mod save;
mod select;
mod send;
mod sessions;
mod sign_in;
mod stats;
mod until_empty;
