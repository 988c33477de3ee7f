"""What a part of the benchmark is, and the ways to print and to judge its figures."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import median

Figures = Iterator[tuple[str, float]]
Samples = dict[str, list[float]]
Medians = dict[str, float]
# It gives what was measured and whether that is enough, or a `KeyError` for a figure not taken.
Target = Callable[[Medians], tuple[str, bool]]

OFFICIAL = {
    "dotnet": ".NET SDK",
    "java": "Java SDK",
    "javascript": "JavaScript SDK",
    "go": "Go SDK",
    "python": "Python SDK",
}
PEERS = {
    "ours": "servicebus-processor",
    "auto": "The same, `auto_prefetch()`",
    **OFFICIAL,
    "azservicebus": "azservicebus crate",
    "bare": "Bare fe2o3-amqp loop",
    "baseline": "The baseline build",
}


@dataclass(frozen=True)
class Part:
    """Measurements that can be run by themselves."""

    # Makes one run with one peer.
    measure: Callable[[str], Figures]
    peers: tuple[str, ...] = ("ours",)
    # Limits `--runs`, for a part that takes minutes.
    most_runs: int | None = None
    # Tables with a row for each peer: by heading, the title of each figure that is named "PEER ...".
    comparisons: dict[str, dict[str, str]] = field(default_factory=dict)
    # The title of each other figure.
    titles: dict[str, str] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values: list[float] | None) -> str:
    if not values:
        return "not run"
    if len(values) == 1:
        return number(values[0])
    return f"{number(median(values))} ({number(min(values))}–{number(max(values))})"


def under(figure: str, limit: float, unit: str) -> Target:
    return lambda medians: (number(medians[figure]) + unit, medians[figure] < limit)


def at_most(figure: str, limit: float, unit: str) -> Target:
    return lambda medians: (number(medians[figure]) + unit, medians[figure] <= limit)


def at_least(figure: str, limit: float, unit: str) -> Target:
    return lambda medians: (number(medians[figure]) + unit, medians[figure] >= limit)


def ratio(figure: str, to: str, holds: Callable[[float], bool]) -> Target:
    def verdict(medians: Medians) -> tuple[str, bool]:
        times = medians[figure] / medians[to]
        peer = OFFICIAL.get(to.split()[0])
        return f"{times:.2f}×" + (f" the {peer}" if peer else ""), holds(times)

    return verdict


def ratio_to_best(
    figure: str,
    pick: Callable[..., str],
    peers: Iterable[str],
    holds: Callable[[float], bool],
    ours: str = "ours",
) -> Target:
    """Compares our figure with that of the peer which `pick`, `min` or `max`, finds."""

    def verdict(medians: Medians) -> tuple[str, bool]:
        best = pick((f"{peer} {figure}" for peer in peers), key=medians.__getitem__)
        return ratio(f"{ours} {figure}", best, holds)(medians)

    return verdict
