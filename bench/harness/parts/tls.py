"""What a message costs over TLS, which is how a real namespace is reached."""

from figures import OFFICIAL, Figures, Part, ratio_to_best
from processes import CONCURRENCY, tls_broker, warm_up_seconds

# Python's asyncio client reaches another port than 5671 only over WebSockets.
RIVALS = [peer for peer in OFFICIAL if peer != "python"]


def measure(peer: str) -> Figures:
    with tls_broker() as broker, broker.consumer(peer, CONCURRENCY, 0) as consumer:
        broker.warm_up(consumer, warm_up_seconds(peer))
        window = broker.window(consumer, 1.0)
        yield f"{peer} tls rate", window.rate
        yield f"{peer} tls cpu", window.cpu
        yield f"{peer} tls memory", consumer.peak_megabytes()


PART = Part(
    measure,
    peers=("ours", "auto", *RIVALS),
    comparisons={
        "Over TLS, on loopback": {
            "tls rate": "Messages a second",
            "tls cpu": "CPU, µs a message",
            "tls memory": "Peak memory, MB",
        }
    },
    targets={
        "CPU a message over TLS: at most a fifth of the best official SDK's": ratio_to_best(
            "tls cpu", min, RIVALS, lambda times: times <= 1 / 5
        )
    },
)
