//! Trace headers that are accepted are written as printable text that reads the same again.
#![no_main]

use servicebus_tracing_glue::TraceContext;

libfuzzer_sys::fuzz_target!(|headers: &str| {
    let (parent, state) = headers.split_once('\n').unwrap_or((headers, ""));
    let Some(context) = TraceContext::parse(parent, Some(state)) else {
        return;
    };
    let written = context.traceparent().expect("a parsed context is valid");
    assert_eq!(written[2..53], parent.trim_ascii()[2..53]);

    let state = context.tracestate();
    assert!(!state.iter().any(|state| state.contains(['\0', '\r', '\n'])));
    let again = TraceContext::parse(&written, state.as_deref()).expect("what we write is valid");
    assert_eq!((again.traceparent(), again.tracestate()), (Some(written), state));
});
