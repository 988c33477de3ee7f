//! The client and the processor against RabbitMQ 4's quorum queues. `tests/interop/run` runs these.

mod node;
mod processing;
mod receiving;
