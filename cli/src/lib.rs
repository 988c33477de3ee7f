//! The parser of the `servicebus` command, as a library so that fuzz targets can reach it.
//!
//! Only the command is a public interface: nothing here is.

#[doc(hidden)]
pub mod line;
