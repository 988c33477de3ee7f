//! Microsoft's SDKs, unmodified, against the broker and the client. `tests/interop/run` installs
//! them, builds a small driver for each, and runs these tests.

mod driver;
mod processor;
mod properties;
mod sdks;

/// A module of tests for one SDK: those that all share, and its own.
macro_rules! suite {
    ($name:ident, $sdk:ident $(, $own:ident)*) => {
        mod $name {
            suite!(@tests $sdk, sdks:
                sends_peeks_and_settles_in_all_four_ways
                renews_a_lock_and_learns_of_a_lost_one
                schedules_and_cancels
                receives_what_subscriptions_select
                works_through_sessions
            );
            suite!(@tests $sdk, properties: exchanges_every_property_type_with_our_client);
            suite!(@tests $sdk, processor: $($own)*);
        }
    };
    (@tests $sdk:ident, $module:ident: $($test:ident)*) => {$(
        #[tokio::test]
        async fn $test() {
            crate::$module::$test(crate::driver::Sdk::$sdk).await;
        }
    )*};
}

suite!(python, Python, sends_to_our_processor, gets_its_trace_back_from_a_forwarding_handler);
suite!(javascript, JavaScript);
suite!(java, Java, shares_sessions_with_our_processor);
suite!(go, Go);
suite!(dotnet, DotNet, shares_sessions_with_our_processor);
