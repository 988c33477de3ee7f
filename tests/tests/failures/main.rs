//! Handlers that fail, on the test bus: parking, the circuit breaker, batches and stalls.

mod batches;
mod breaker;
mod layers;
mod parking;
mod rig;
mod session_batches;
mod stalls;
