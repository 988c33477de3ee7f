//! Benchmarks and the chaos run of servicebus-processor.
