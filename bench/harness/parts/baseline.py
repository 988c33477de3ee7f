"""The cost of a plain message in this build and in another, which take turns on the same broker."""

from figures import Figures, Part, ratio
from processes import CONCURRENCY, Broker


def measure(peer: str) -> Figures:
    with Broker() as broker, broker.consumer(peer, CONCURRENCY, 0) as consumer:
        broker.window(consumer, 0.3)
        yield f"{peer} compared cpu", broker.window(consumer, 1.0).cpu
        yield f"{peer} compared memory", consumer.peak_megabytes()


PART = Part(
    measure,
    peers=("ours", "baseline"),
    comparisons={
        "Cost on loopback, beside the baseline": {
            "compared cpu": "CPU, µs a message",
            "compared memory": "Peak memory, MB",
        }
    },
    targets={
        f"{title}: no more than the baseline's": ratio(
            f"ours compared {figure}", f"baseline compared {figure}", lambda times: times <= 1
        )
        for figure, title in (("cpu", "CPU a message"), ("memory", "Peak memory"))
    },
)
