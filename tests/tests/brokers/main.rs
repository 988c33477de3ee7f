//! The client and the processor against plain AMQP 1.0 brokers. `tests/interop/run` runs these.

/// The tests of what the products do alike.
macro_rules! shared_tests {
    ($product:ident) => {
        shared_tests!($product, receiving:
            a_large_message_keeps_its_fields_and_property_types
            an_abandon_counts_as_a_delivery_and_a_release_does_not
            receiving_can_delete
            a_batch_arrives_in_order_on_a_queue_whose_name_is_no_plain_word
        );
        shared_tests!($product, processing:
            three_processes_lose_nothing_though_one_is_killed_and_the_broker_crashes
            a_message_that_keeps_failing_is_dead_lettered_and_can_be_read_back
            a_stopped_processor_finishes_what_it_began_and_resumes_with_the_rest
            closing_completes_what_it_began_and_leaves_the_rest_uncharged
        );
    };
    ($product:ident, $module:ident: $($test:ident)*) => {$(
        #[tokio::test]
        async fn $test() {
            crate::$module::$test(crate::node::Product::$product).await;
        }
    )*};
}

mod artemis;
mod node;
mod processing;
mod rabbitmq;
mod receiving;
