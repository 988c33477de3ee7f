"""Sessions that go on beside failing ones, and sessions that are handled in batches."""

from figures import Figures, Part, ratio, under
from processes import Broker

HEALTHY = "200 healthy sessions on 16 slots at 20 ms"
BATCHES = "1,000 messages in 4 sessions at 20 ms, in batches of 100"


def run(*arguments: object) -> float:
    with Broker("--sessions", 1) as broker:
        broker.ask("latency", 20)
        return broker.run(*arguments)


def measure(_: str) -> Figures:
    yield "healthy alone", run("failing-sessions", 0)
    yield "healthy beside failing", run("failing-sessions", 100)
    yield "session batches", run("session-batches", 100)


PART = Part(
    measure,
    titles={
        "healthy alone": f"{HEALTHY}, messages a second",
        "healthy beside failing": f"{HEALTHY}, beside 100 failing ones, messages a second",
        "session batches": f"{BATCHES}, s",
    },
    targets={
        f"{HEALTHY}, beside 100 failing ones: 90% of the rate without them": ratio(
            "healthy beside failing", "healthy alone", lambda times: times >= 0.9
        ),
        f"{BATCHES}: under 0.6 s": under("session batches", 0.6, " s"),
    },
)
