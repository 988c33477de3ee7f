"""The commands that take a whole backlog out of a queue, timed from their start to their end."""

import contextlib
import time

from figures import Figures, Part, at_least, under
from processes import Broker

COUNT = 100_000
SLOWEST_RATE = 500
# For each: the broker's command that makes its backlog, and its arguments.
COMMANDS = {
    "move": ("fill", "--to", "bench-0"),
    "purge": ("fill", "--yes"),
    "replay": ("dead-letter", "--to", "bench-0"),
}


def take_all(name: str, count: int) -> tuple[float, float]:
    """Gives messages a second, and the peak memory in MB."""
    making, *arguments = COMMANDS[name]
    with Broker("--further-queues", 1) as broker:
        broker.ask(making, count)
        broker.ask("latency", 20)
        started, memory = time.monotonic(), 0.0
        with broker.client("servicebus", name, "--queue", "bench", *arguments) as command:
            while (status := command.child.poll()) is None:
                if time.monotonic() - started > count / SLOWEST_RATE:
                    raise TimeoutError(f"{name} did not end")
                # A process that has just ended has no memory to read.
                with contextlib.suppress(TypeError):
                    memory = command.peak_megabytes()
                time.sleep(0.02)
        rate = count / (time.monotonic() - started)
        ledger = broker.ask("latency", 0)
    left, copies = ledger["available"] + ledger["dead_letters"], 0 if name == "purge" else count
    if (status, left, ledger["sent_on"]) != (0, 0, copies):
        raise RuntimeError(f"{name} ended with status {status}, and the broker has {ledger}")
    return rate, memory


def measure(_: str) -> Figures:
    for name in COMMANDS:
        rate, memory = take_all(name, COUNT)
        yield f"{name} rate", rate
        yield f"{name} memory", memory


PART = Part(
    measure,
    most_runs=1,
    titles={
        f"{name} {figure}": f"`servicebus {name}` of {COUNT:,} messages at 20 ms, {unit}"
        for name in COMMANDS
        for figure, unit in (("rate", "messages a second"), ("memory", "peak memory in MB"))
    },
    targets={
        f"`servicebus {name}`: {title}": target
        for name in COMMANDS
        for title, target in {
            "at least 2,000 messages a second": at_least(f"{name} rate", 2_000, ""),
            "under 100 MB": under(f"{name} memory", 100, " MB"),
        }.items()
    },
)
