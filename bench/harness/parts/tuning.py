"""Tries each other client at several prefetch counts, to choose `processes.PREFETCH`."""

from figures import Figures, Part
from processes import CONCURRENCY, PREFETCH, Broker, warm_up_seconds

COUNTS = (0, 64, 256, 1024)


def measure(peer: str) -> Figures:
    for count in COUNTS:
        with (
            Broker() as broker,
            broker.consumer(peer, CONCURRENCY, 0, "--prefetch", count) as client,
        ):
            broker.warm_up(client, warm_up_seconds(peer))
            yield f"{peer} cpu with {count}", broker.window(client, 1.0).cpu
            broker.ask("latency", 20)
            yield f"{peer} rate with {count}", broker.window(client, 1.0, lead_in=0.3).rate


PART = Part(
    measure,
    peers=tuple(PREFETCH),
    comparisons={
        f"{title}, by prefetch": {f"{figure} with {count}": f"{count:,}" for count in COUNTS}
        for figure, title in (("rate", "Messages a second at 20 ms"), ("cpu", "CPU µs a message"))
    },
)
