//! Makes every Rust snippet of the manual a doctest.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme: "README.md",
    administration: "docs/administration.md",
    batches: "docs/batches.md",
    broker: "docs/broker.md",
    connecting: "docs/connecting.md",
    guide: "docs/guide.md",
    handlers: "docs/handlers.md",
    health: "docs/health.md",
    lifecycle: "docs/lifecycle.md",
    locks_and_settlement: "docs/locks-and-settlement.md",
    prefetch: "docs/prefetch.md",
    recipes: "docs/recipes.md",
    retries: "docs/retries.md",
    rules: "docs/rules.md",
    sending: "docs/sending.md",
    services: "docs/services.md",
    sessions: "docs/sessions.md",
    telemetry: "docs/telemetry.md",
    testing: "docs/testing.md",
}
