//! Trace headers and metric publishers, with no broker.

mod baggage;
mod headers;
mod logs;
mod publishers;
