"""Each message is completed, and its body sent to two other queues, in one transaction."""

import time

from figures import Figures, Medians, Part, ratio_to_best
from processes import CONCURRENCY, Broker, warm_up_seconds

RIVALS = ("dotnet", "java")
DESTINATIONS = 2


def measure(peer: str) -> Figures:
    with Broker("--further-queues", DESTINATIONS) as broker:
        broker.expected_rate = 2_000
        # Now and then it fails to read the answer to a declare, as it does on Azure too:
        # https://github.com/Azure/azure-amqp/issues/262
        broker.allows_redelivery = peer == "dotnet"
        with broker.consumer(peer, CONCURRENCY, 0, "--atomic") as consumer:
            broker.warm_up(consumer, warm_up_seconds(peer))
            broker.ask("latency", 20)
            rate = broker.window(consumer, 2.0, lead_in=0.3).rate
        # With the consumer gone, the ledger comes to rest.
        time.sleep(0.2)
        ledger = broker.ask("latency", 20)
        if peer == "ours":
            yield "atomic round trip", broker.run("round-trip")
    if ledger["sent_on"] != DESTINATIONS * ledger["completed"]:
        raise RuntimeError(f"{peer} did not send once to each queue for each message: {ledger}")
    yield f"{peer} atomic", rate


def near_the_bound(medians: Medians) -> tuple[str, bool]:
    share = medians["ours atomic"] * 2 * medians["atomic round trip"] / 1000 / CONCURRENCY
    return f"{share:.1%}", share >= 0.85


PART = Part(
    measure,
    peers=("ours", *RIVALS),
    comparisons={
        "Complete and send to two queues in one transaction, 20 ms": {"atomic": "Messages a second"}
    },
    targets={
        "Transactions: at least 85% of concurrency ÷ two round trips": near_the_bound,
        "Transactions: ahead of the .NET and Java SDKs": ratio_to_best(
            "atomic", max, RIVALS, lambda times: times > 1
        ),
    },
)
