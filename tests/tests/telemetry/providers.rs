//! Providers that are passed to a client, in place of the global ones.

use opentelemetry::metrics::NoopMeterProvider;
use opentelemetry::trace::noop::NoopTracerProvider;
use opentelemetry::{Context, global};

use crate::metrics::total;
use crate::rig::*;

const SENT: &str = "messaging.client.sent.messages";

#[test]
fn a_client_records_with_the_providers_that_it_was_given() {
    with_each([Setup::Neither], async |rig| {
        let builder = client_of(&rig.broker)
            .tracer_provider(rig.tracer_provider.clone())
            .meter_provider(rig.meter_provider.clone());
        build(builder, || ()).sender("orders").send("seen").await.unwrap();
        rig.client.sender("orders").send("unseen").await.unwrap();

        assert_eq!((rig.named("send orders").len(), total(&rig, SENT, &[])), (1, 1));
    });
}

#[test]
fn given_providers_take_the_place_of_the_global_ones() {
    with_each([Setup::Sdk], async |rig| {
        let builder = client_of(&rig.broker)
            .tracer_provider(NoopTracerProvider::new())
            .meter_provider(NoopMeterProvider::new());
        let silent = build(builder, || {
            global::set_tracer_provider(rig.tracer_provider.clone());
            global::set_meter_provider(rig.meter_provider.clone());
        });
        silent.sender("orders").send("unseen").await.unwrap();
        rig.client.sender("orders").send("seen").await.unwrap();

        assert_eq!((rig.named("send orders").len(), total(&rig, SENT, &[])), (1, 1));
    });
}

#[test]
fn a_first_span_that_is_suppressed_does_not_turn_tracing_off() {
    with_each([Setup::Sdk], async |rig| {
        use opentelemetry::context::FutureExt;

        let orders = rig.client.sender("orders");
        let suppressed = Context::new().with_telemetry_suppressed();
        orders.send("unseen").with_context(suppressed).await.unwrap();
        orders.send("seen").await.unwrap();
        assert_eq!(rig.named("send orders").len(), 1);
    });
}
