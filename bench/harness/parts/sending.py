"""Many tasks that send through one client, each waiting for its confirmation."""

import time

from figures import OFFICIAL, Figures, Part, ratio_to_best
from processes import CONCURRENCY, DISTANT_SECONDS, Broker, Process, warm_up_seconds

SIZES = {"singly": 1, "in batches": 100}


def sender(broker: Broker, peer: str, size: int) -> Process:
    if peer == "ours":
        return broker.client("measure", "send", CONCURRENCY, size)
    return broker.client(f"{peer}-peer", CONCURRENCY, 0, "--send", size)


def measure(peer: str) -> Figures:
    for way, size in SIZES.items():
        with Broker() as broker, sender(broker, peer, size) as client:
            broker.sending_window(client, warm_up_seconds(peer) * 0.7)
            broker.ask("latency", 20)
            time.sleep(0.2)
            window = broker.sending_window(client, DISTANT_SECONDS)
        yield f"{peer} sent {way}", window.rate
        yield f"{peer} cpu {way}", window.cpu


PART = Part(
    measure,
    peers=("ours", *OFFICIAL),
    comparisons={
        f"Sending from {CONCURRENCY} tasks, 20 ms": {
            "sent singly": "Singly, messages a second",
            "cpu singly": "CPU, µs a message",
            "sent in batches": "In batches of 100, messages a second",
            "cpu in batches": "CPU, µs a message",
        }
    },
    targets={
        title: target
        for way, share, words in (("singly", 1 / 3, "a third"), ("in batches", 1 / 2, "half"))
        for title, target in {
            f"Sending {way}: 98% of the best official SDK's rate": ratio_to_best(
                f"sent {way}", max, OFFICIAL, lambda times: times >= 0.98
            ),
            f"Sending {way}: at most {words} of the best official SDK's CPU": ratio_to_best(
                f"cpu {way}", min, OFFICIAL, lambda times, share=share: times <= share
            ),
        }.items()
    },
)
