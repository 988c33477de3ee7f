"""Whether the commands of the part `bulk` need more memory for ten times as many messages."""

from concurrent.futures import ThreadPoolExecutor

from figures import Figures, Part, ratio

from parts.bulk import COMMANDS, COUNT, take_all


def measure(_: str) -> Figures:
    """Only memory is wanted, so the three run side by side."""
    with ThreadPoolExecutor() as pool:
        results = {name: pool.submit(take_all, name, 10 * COUNT) for name in COMMANDS}
    for name, result in results.items():
        yield f"{name} tenfold memory", result.result()[1]


PART = Part(
    measure,
    most_runs=1,
    titles={
        f"{name} tenfold memory": f"`servicebus {name}` of {10 * COUNT:,}, peak memory in MB"
        for name in COMMANDS
    },
    targets={
        f"`servicebus {name}`: the same memory (within 10%) for ten times as many": ratio(
            f"{name} tenfold memory", f"{name} memory", lambda times: times <= 1.1
        )
        for name in COMMANDS
    },
)
