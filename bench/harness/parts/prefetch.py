"""Few handlers at a distance, which `auto_prefetch()` has to keep busy without hoarding."""

import time

from figures import OFFICIAL, Figures, Medians, Part, at_most, ratio, ratio_to_best
from processes import Broker, warm_up_seconds

HANDLERS, WORK_MS = 8, 4
DISTANCES = (30, 100)
MEBIBYTE = 2**20
# The default `max_prefetch_bytes`, what the handlers hold, and 25 MB.
MEMORY_LIMIT = (64 + HANDLERS) * MEBIBYTE / 1e6 + 25


def rates(peer: str) -> Figures:
    with Broker() as broker, broker.consumer(peer, HANDLERS, WORK_MS) as consumer:
        broker.expected_rate = 2_000
        broker.warm_up(consumer, warm_up_seconds(peer) / 5)
        for delay in (0, *DISTANCES):
            broker.ask("latency", delay)
            lead_in = 0.1 + delay / (50 if peer == "auto" else 500)
            yield f"{peer} few {delay}", broker.window(consumer, 1.0, lead_in).rate


def slow_handlers() -> Figures:
    with Broker() as broker:
        broker.ask("latency", 30)
        broker.ask("fill", 1_000)
        with broker.consumer("auto", HANDLERS, 3_000):
            time.sleep(7)
            yield "slow held", broker.ask("latency", 30)["peak_locked"]


def competing() -> Figures:
    """The backlog is short, so that what the slow one hoards delays the end."""
    alone, backlog = 0.0, 5_000
    for work_ms in (WORK_MS, 10 * WORK_MS):
        with Broker() as broker, broker.consumer("auto", HANDLERS, work_ms) as consumer:
            broker.ask("latency", 30)
            alone += broker.window(consumer, 1.0, lead_in=0.8).rate
    with (
        Broker("--lock-ms", 5_000) as broker,
        broker.consumer("auto", HANDLERS, WORK_MS),
        broker.consumer("auto", HANDLERS, 10 * WORK_MS),
    ):
        broker.ask("latency", 30)
        broker.ask("fill", 1_000)
        first = broker.ask("drained")
        broker.ask("fill", backlog)
        last = broker.ask("drained")
    yield "competing alone", alone
    yield (
        "competing",
        (last["completed"] - first["completed"]) / (last["seconds"] - first["seconds"]),
    )
    yield "competing lost", last["failed"]


def large_messages() -> Figures:
    with Broker("--body-size", MEBIBYTE) as broker:
        broker.ask("latency", 100)
        broker.ask("fill", 500)
        with broker.consumer("auto", HANDLERS, 40) as consumer:
            broker.ask("drained")
            yield "large memory", consumer.peak_megabytes()


def measure(peer: str) -> Figures:
    yield from rates(peer)
    if peer == "auto":
        yield from slow_handlers()
        yield from competing()
        yield from large_messages()


def shared_fairly(medians: Medians) -> tuple[str, bool]:
    share, lost = medians["competing"] / medians["competing alone"], medians["competing lost"]
    return f"{share:.1%}, {lost:.0f} lost", share >= 0.9 and lost == 0


FEW = f"{HANDLERS} handlers of {WORK_MS} ms"
PART = Part(
    measure,
    peers=("ours", "auto", *OFFICIAL),
    comparisons={
        f"{FEW}, messages a second": {
            "few 0": "Loopback",
            **{f"few {delay}": f"{delay} ms" for delay in DISTANCES},
        }
    },
    titles={
        "slow held": f"`auto_prefetch()`, {HANDLERS} handlers of 3 s: most messages held",
        "competing alone": "`auto_prefetch()`, a fast and a slow consumer apart, messages a second",
        "competing": "The two on one queue, messages a second",
        "large memory": "`auto_prefetch()`, messages of 1 MiB: peak memory, MB",
    },
    targets={
        **{
            f"`auto_prefetch()`, {FEW} at {delay} ms: 90% of the rate on loopback": ratio(
                f"auto few {delay}", "auto few 0", lambda times: times >= 0.9
            )
            for delay in DISTANCES
        },
        **{
            f"`auto_prefetch()`, {FEW} at {delay} ms: 4× the best official SDK": ratio_to_best(
                f"few {delay}", max, OFFICIAL, lambda times: times >= 4, ours="auto"
            )
            for delay in DISTANCES
        },
        "`auto_prefetch()`, handlers of 3 s: at most twice as many messages held": at_most(
            "slow held", 2 * HANDLERS, ""
        ),
        "`auto_prefetch()`, competing: 90% of the summed rates, no lock lost": shared_fairly,
        f"`auto_prefetch()`, messages of 1 MiB: at most {MEMORY_LIMIT:.0f} MB": at_most(
            "large memory", MEMORY_LIMIT, " MB"
        ),
    },
)
