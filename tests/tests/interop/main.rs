//! Microsoft's SDKs, unmodified, against the broker and the client. `tests/interop/run` installs
//! them, builds a small driver for each, and runs these tests.

mod driver;
mod properties;
mod sdks;

use driver::Sdk;

macro_rules! sdk_tests {
    ($($module:ident: $sdk:ident { $($extra:item)* })*) => {$(
        mod $module {
            use super::*;

            sdk_tests!(@each $sdk, sdks:
                sends_peeks_and_settles_in_all_four_ways
                renews_a_lock_and_learns_of_a_lost_one
                schedules_and_cancels
                receives_what_subscriptions_select
                works_through_sessions
            );
            sdk_tests!(@each $sdk, properties: exchanges_every_property_type_with_our_client);
            $($extra)*
        }
    )*};
    (@each $sdk:ident, $module:ident: $($name:ident)*) => {$(
        #[tokio::test]
        async fn $name() {
            $module::$name(Sdk::$sdk).await;
        }
    )*};
}

sdk_tests! {
    python: Python {}
    javascript: JavaScript {}
    java: Java {}
    go: Go {}
}
