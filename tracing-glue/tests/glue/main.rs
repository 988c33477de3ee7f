//! Trace headers and metric publishers, with no broker.

mod headers;
mod logs;
mod publishers;
