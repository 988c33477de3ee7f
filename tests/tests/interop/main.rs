//! Microsoft's SDKs, unmodified, against the broker and the client. `tests/interop/run` installs
//! them, builds a small driver for each, and runs these tests.

mod administration;
mod driver;
mod processor;
mod properties;
mod sdks;
mod transactions;

/// A module of tests for one SDK: those that all share, and its own.
macro_rules! suite {
    ($name:ident, $sdk:ident $(, $module:ident: $($own:ident)+)*) => {
        mod $name {
            suite!(@tests $sdk, sdks:
                sends_peeks_and_settles_in_all_four_ways
                renews_a_lock_and_learns_of_a_lost_one
                schedules_and_cancels
                receives_what_subscriptions_select
                works_through_sessions
            );
            suite!(@tests $sdk, properties: exchanges_every_property_type_with_our_client);
            suite!(@tests $sdk, administration: administers_entities_and_reads_their_counts);
            $(suite!(@tests $sdk, $module: $($own)+);)*
        }
    };
    (@tests $sdk:ident, $module:ident: $($test:ident)*) => {$(
        #[tokio::test]
        async fn $test() {
            crate::$module::$test(crate::driver::Sdk::$sdk).await;
        }
    )*};
}

suite!(python, Python,
    processor: sends_to_our_processor gets_its_trace_back_from_a_forwarding_handler
);
suite!(javascript, JavaScript);
suite!(java, Java,
    processor: shares_sessions_with_our_processor,
    transactions: commits_and_rolls_back_within_one_entity commits_and_rolls_back_across_entities
);
suite!(go, Go);
suite!(dotnet, DotNet,
    processor: shares_sessions_with_our_processor,
    transactions: commits_and_rolls_back_within_one_entity commits_and_rolls_back_across_entities
        commits_a_session_state_with_its_step
);
