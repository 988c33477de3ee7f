"""Every consumer on a backlog of plain messages, at each round trip."""

from figures import OFFICIAL, Figures, Medians, Part, Target, ratio, ratio_to_best, under
from processes import CONCURRENCY, DISTANT_SECONDS, Broker, warm_up_seconds

ROUND_TRIPS = {0: "Loopback", 1: "1 ms", 20: "20 ms", 100: "100 ms"}


def measure(peer: str) -> Figures:
    with Broker() as broker, broker.consumer(peer, CONCURRENCY, 0) as consumer:
        broker.warm_up(consumer, warm_up_seconds(peer))
        for delay in ROUND_TRIPS:
            broker.ask("latency", delay)
            lead_in = 0.1 + delay / (100 if peer == "auto" else 500)
            window = broker.window(consumer, DISTANT_SECONDS if delay == 20 else 1.0, lead_in)
            yield f"{peer} rate {delay}", window.rate
            if delay == 0:
                yield f"{peer} cpu", window.cpu
                yield f"{peer} broker cpu", window.broker_cpu
                yield f"{peer} memory", consumer.peak_megabytes()
    if peer != "bare":
        with Broker() as broker, broker.consumer(peer, CONCURRENCY, 10) as consumer:
            broker.warm_up(consumer, warm_up_seconds(peer) / 4)
            broker.ask("latency", 20)
            yield f"{peer} rate 20 working", broker.window(consumer, 1.0, lead_in=0.3).rate
    if peer == "ours":
        with Broker() as broker:
            yield "broker ready", broker.ready_ms
            for delay in ROUND_TRIPS:
                broker.ask("latency", delay)
                yield f"round trip {delay}", broker.run("round-trip")


def near_the_bound(rate: str, work_ms: int) -> Target:
    def verdict(medians: Medians) -> tuple[str, bool]:
        share = medians[rate] * (medians["round trip 20"] + work_ms) / 1000 / CONCURRENCY
        return f"{share:.1%}", share >= 0.9

    return verdict


PART = Part(
    measure,
    peers=("ours", "auto", *OFFICIAL, "azservicebus", "bare"),
    comparisons={
        "Messages a second, by round trip": {
            **{f"rate {delay}": name for delay, name in ROUND_TRIPS.items()},
            "rate 20 working": "20 ms, 10 ms handlers",
        },
        "Cost on loopback": {"cpu": "CPU, µs a message", "memory": "Peak memory, MB"},
    },
    titles={
        "broker ready": "The broker's start, ms",
        "ours broker cpu": "The broker's CPU, µs a message",
        **{
            f"round trip {delay}": f"Measured round trip ({name.lower()}), ms"
            for delay, name in ROUND_TRIPS.items()
        },
    },
    targets={
        "Rate at 20 ms, instant handlers: at least 90% of concurrency ÷ round trip": (
            near_the_bound("ours rate 20", 0)
        ),
        "Rate at 20 ms, 10 ms handlers: at least 90% of concurrency ÷ (round trip + 10 ms)": (
            near_the_bound("ours rate 20 working", 10)
        ),
        "Rate at 20 ms, instant handlers: 98% of the best official SDK's": ratio_to_best(
            "rate 20", max, OFFICIAL, lambda times: times >= 0.98
        ),
        "CPU a message: at most a third of the best official SDK's": ratio_to_best(
            "cpu", min, OFFICIAL, lambda times: times <= 1 / 3
        ),
        "CPU a message: at most 0.75× the bare loop's": ratio(
            "ours cpu", "bare cpu", lambda times: times <= 0.75
        ),
        "The broker is ready in under 50 ms": under("broker ready", 50, " ms"),
        "The broker's CPU a message: at most the processor's": ratio(
            "ours broker cpu", "ours cpu", lambda times: times <= 1
        ),
    },
)
