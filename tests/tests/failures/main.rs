//! What keeps handlers working, on the test bus: parking, the circuit breaker, batches, stalls and
//! prefetch.

mod batches;
mod breaker;
mod layers;
mod parking;
mod prefetch;
mod retry_queue;
mod rig;
mod sending;
mod session_batches;
mod stalls;
mod tiers;
