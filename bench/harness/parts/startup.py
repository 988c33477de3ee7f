"""Many processors that start at once on one client, each on a queue of its own."""

from figures import Figures, Part, under
from processes import Broker

PROCESSORS = 300
TITLE = f"{PROCESSORS} processors on one client at 50 ms, until all are ready"


def measure(_: str) -> Figures:
    with Broker("--further-queues", PROCESSORS) as broker:
        broker.ask("latency", 50)
        yield "startup", broker.run("startup", PROCESSORS)


PART = Part(
    measure,
    titles={"startup": f"{TITLE}, s"},
    targets={f"{TITLE}: under 1 s": under("startup", 1, " s")},
)
