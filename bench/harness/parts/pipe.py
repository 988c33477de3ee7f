"""What `servicebus receive` into a pipe costs, beside the library that it is built on."""

import subprocess

from figures import Figures, Part, ratio
from processes import CONCURRENCY, Broker, Process


def cpu(broker: Broker, consumer: Process) -> float:
    broker.warm_up(consumer, 0.3)
    return broker.window(consumer, 1.0).cpu


def measure(_: str) -> Figures:
    with Broker() as broker, broker.consumer("ours", CONCURRENCY, 0) as library:
        yield "library cpu", cpu(broker, library)
    receive = ("receive", "--queue", "bench", "--concurrency", CONCURRENCY)
    with Broker() as broker, broker.client("servicebus", *receive) as command:
        reader = subprocess.Popen(["cat"], stdin=command.child.stdout, stdout=subprocess.DEVNULL)
        yield "pipe cpu", cpu(broker, command)
    reader.wait()


PART = Part(
    measure,
    titles={
        "pipe cpu": "`servicebus receive` into a pipe, CPU µs a message",
        "library cpu": "The library just before it, CPU µs a message",
    },
    targets={
        "`servicebus receive` into a pipe: at most 3× the library's CPU": ratio(
            "pipe cpu", "library cpu", lambda times: times <= 3
        )
    },
)
