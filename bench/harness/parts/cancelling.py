"""Sends that are dropped while they wait for a distant broker."""

from figures import Figures, Part, ratio
from processes import Broker

FEW, MANY = 2_500, 25_000


def measure(_: str) -> Figures:
    for count in (FEW, MANY):
        with Broker() as broker:
            broker.ask("latency", 200)
            yield f"cancelling {count}", broker.run("cancel-sends", count)


PART = Part(
    measure,
    titles={f"cancelling {count}": f"Cancelling {count:,} sends, ms" for count in (FEW, MANY)},
    targets={
        "Cancelling ten times the sends: at most ten times as long": ratio(
            f"cancelling {MANY}", f"cancelling {FEW}", lambda times: times <= 10
        )
    },
)
