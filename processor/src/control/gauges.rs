//! A processor's health, as its gauges show it.

use servicebus_tracing_glue::{HealthFigures, HealthSource};

use super::Control;
use crate::HealthState;

impl HealthSource for Control {
    fn figures(&self) -> HealthFigures {
        let health = self.health();
        HealthFigures {
            states: HealthState::ALL.map(|state| (state.name(), state == health.state)).to_vec(),
            is_stalled: health.stalled.is_some(),
            concurrency: health.concurrency,
            parked: health.parked,
            is_parking_full: health.parking_full,
            oldest_handler: health.oldest_handler.unwrap_or_default(),
            oldest_parked: health.oldest_parked.map(|parked| parked.age).unwrap_or_default(),
        }
    }
}
