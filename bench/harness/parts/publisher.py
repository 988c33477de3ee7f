"""What a metric publisher that blocks costs the processor."""

from figures import Figures, Part, ratio
from processes import CONCURRENCY, Broker


def measure(_: str) -> Figures:
    for name, options in (("absent", ()), ("blocking", ("--blocking-publisher",))):
        with Broker() as broker, broker.consumer("ours", CONCURRENCY, 0, *options) as consumer:
            broker.window(consumer, 0.2)
            yield f"publisher {name}", broker.window(consumer, 1.0).rate


PART = Part(
    measure,
    titles={
        "publisher absent": "No metric publisher, messages a second",
        "publisher blocking": "A publisher that blocks for 100 ms, messages a second",
    },
    targets={
        "A publisher that blocks for 100 ms: over 0.9× the rate without it": ratio(
            "publisher blocking", "publisher absent", lambda times: times > 0.9
        )
    },
)
