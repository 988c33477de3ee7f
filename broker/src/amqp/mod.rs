//! AMQP 1.0 on the wire, as far as a broker needs it.
//!
//! A broker mostly passes bytes on, so values are read in place and never built into trees. This
//! also keeps the client's codec from being checked only against itself.

pub(crate) mod field;
pub(crate) mod frame;
pub(crate) mod sections;
pub(crate) mod writer;
