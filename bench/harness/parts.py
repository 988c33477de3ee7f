"""The parts of the benchmark. Each function makes one run, and yields named figures."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

from processes import Broker

Figures = Iterator[tuple[str, float]]

CONCURRENCY = 64
ROUND_TRIPS_MS = (0, 1, 20, 100)
CONCURRENCY_STEPS = (100, 1_000, 10_000)
SESSION_STEPS = (10, 100, 1_000)
OFFICIAL = {
    "java": "Java SDK",
    "javascript": "JavaScript SDK",
    "go": "Go SDK",
    "python": "Python SDK",
}
PEERS = {
    "ours": "servicebus-processor",
    **OFFICIAL,
    "azservicebus": "azservicebus crate",
    "bare": "Bare fe2o3-amqp loop",
}
# Compilers that run alongside the program need longer to finish their work.
WARM_UP_SECONDS = {"java": 10.0, "javascript": 1.5}
TELEMETRY_SYMBOL = re.compile(r"tracing|opentelemetry|telemetry")


def peers(chosen: list[str]) -> Figures:
    for peer in chosen:
        warm_up = WARM_UP_SECONDS.get(peer, 0.3)
        with Broker() as broker, broker.consumer(peer, CONCURRENCY, 0) as consumer:
            for _ in range(2):
                broker.window(consumer, warm_up / 2)
            for delay in ROUND_TRIPS_MS:
                broker.ask("latency", delay)
                window = broker.window(
                    consumer, 2.0 if delay == 100 else 1.0, lead_in=0.1 + delay / 500
                )
                yield f"{peer} rate {delay}", window.rate
                if delay == 0:
                    yield f"{peer} cpu", window.cpu
                    yield f"{peer} broker cpu", window.broker_cpu
                    yield f"{peer} memory", consumer.peak_megabytes()
        if peer == "bare":
            continue
        with Broker() as broker, broker.consumer(peer, CONCURRENCY, 10) as consumer:
            broker.window(consumer, warm_up / 4)
            broker.ask("latency", 20)
            yield f"{peer} rate 20 working", broker.window(consumer, 1.0).rate
    with Broker() as broker:
        yield "broker ready", broker.ready_ms
        for delay in ROUND_TRIPS_MS:
            broker.ask("latency", delay)
            yield f"round trip {delay}", broker.round_trip_ms()


def arrival() -> Figures:
    with Broker() as broker, broker.consumer("ours", CONCURRENCY, 0) as consumer:
        rate = broker.window(consumer, 0.5).rate / 2
    with Broker() as broker, broker.consumer("ours", CONCURRENCY, 0, "--time-arrivals") as consumer:
        broker.ask("fill", 1_000)
        broker.ask("drained")
        broker.ask("pace", int(rate), 2)
        broker.ask("drained")
        report = consumer.ask("close")
    yield "arrival rate", rate
    yield "arrival p50", report["arrival_p50_ms"]
    yield "arrival p99", report["arrival_p99_ms"]


def memory() -> Figures:
    step = 100_000
    with Broker() as broker:
        broker.ask("fill", step)
        with broker.consumer("ours", CONCURRENCY, 0) as consumer:
            first = broker.ask("next-completion")
            last = broker.ask("drained")
            yield (
                "first 100k rate",
                (step - first["completed"]) / (last["seconds"] - first["seconds"]),
            )
            yield "memory 100k", consumer.peak_megabytes()
            while last["completed"] < 1_000_000:
                broker.ask("fill", step)
                last = broker.ask("drained")
            yield "memory 1m", consumer.peak_megabytes()
            confirmed = consumer.ask("close")["confirmed"]
    if not confirmed == last["completed"] == last["delivered"]:
        raise RuntimeError(f"the processor confirmed {confirmed}, but the broker has {last}")


def scaling() -> Figures:
    for concurrency in CONCURRENCY_STEPS:
        # Each handler outlasts half its lock, so each message is renewed.
        with (
            Broker("--lock-ms", 2_000) as broker,
            broker.consumer("ours", concurrency, 1_300) as consumer,
        ):
            window = broker.window(consumer, 2.0, lead_in=0.5)
        yield f"concurrency {concurrency} cpu", window.cpu
        yield f"concurrency {concurrency} renewals", window.renewals
    for count in SESSION_STEPS:
        with (
            Broker("--sessions", count) as broker,
            broker.consumer("ours", count, 0, "--sessions") as consumer,
        ):
            broker.window(consumer, 0.3)
            yield f"sessions {count} cpu", broker.window(consumer, 0.7).cpu


def publisher() -> Figures:
    for name, options in (("absent", ()), ("blocking", ("--blocking-publisher",))):
        with Broker() as broker, broker.consumer("ours", CONCURRENCY, 0, *options) as consumer:
            broker.window(consumer, 0.2)
            yield f"publisher {name}", broker.window(consumer, 1.0).rate


def profile() -> Figures:
    if not shutil.which("perf"):
        return
    with tempfile.NamedTemporaryFile() as samples:
        with Broker() as broker, broker.consumer("ours", CONCURRENCY, 0) as consumer:
            broker.ask("fill", int(broker.window(consumer, 0.2).rate * 2))
            record = [
                "perf",
                "record",
                "-q",
                "-N",
                "-e",
                "cpu-clock",
                "-F",
                "5000",
                "-o",
                samples.name,
            ]
            subprocess.run([*record, "-p", str(consumer.child.pid), "--", "sleep", "1"], check=True)
        script = ["perf", "script", "-F", "ip,sym", "-i", samples.name]
        symbols = subprocess.check_output(script, text=True).splitlines()
    yield (
        "telemetry share",
        100 * sum(bool(TELEMETRY_SYMBOL.search(symbol)) for symbol in symbols) / len(symbols),
    )
