"""Turns samples into tables, and judges each target by the medians."""

import os
import re
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from statistics import median

from parts import CONCURRENCY, CONCURRENCY_STEPS, OFFICIAL, PEERS, ROUND_TRIPS_MS, SESSION_STEPS

Samples = dict[str, list[float]]
Verdict = tuple[str, bool]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values: list[float] | None) -> str:
    if not values:
        return "not run"
    return f"{number(median(values))} ({number(min(values))}–{number(max(values))})"


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def targets(middle: dict[str, float]) -> dict[str, Callable[[], Verdict]]:
    """Each verdict raises `KeyError` if a part that it needs was not run."""

    def share_of_bound(rate: str, work_ms: int) -> Verdict:
        share = middle[rate] * (middle["round trip 20"] + work_ms) / 1000 / CONCURRENCY
        return f"{share:.1%}", share >= 0.9

    def ratio(figure: str, to: str, holds: Callable[[float], bool]) -> Verdict:
        times = middle[figure] / middle[to]
        peer = OFFICIAL.get(to.split()[0])
        return f"{times:.2f}×" + (f" the {peer}" if peer else ""), holds(times)

    def best_official(pick: Callable[..., str], figure: str) -> str:
        return pick((f"{peer} {figure}" for peer in OFFICIAL), key=middle.__getitem__)

    def under(figure: str, limit: float, unit: str) -> Verdict:
        return number(middle[figure]) + unit, middle[figure] < limit

    def growth(kind: str, steps: tuple[int, ...]) -> Verdict:
        changes = [b / a - 1 for a, b in pairwise(middle[f"{kind} {step} cpu"] for step in steps)]
        return ", ".join(f"{change:+.0%}" for change in changes), max(changes) < 0.5

    return {
        "Rate at 20 ms, instant handlers: at least 90% of concurrency ÷ round trip": lambda: (
            share_of_bound("ours rate 20", 0)
        ),
        "Rate at 20 ms, 10 ms handlers: at least 90% of concurrency ÷ (round trip + 10 ms)": lambda: (
            share_of_bound("ours rate 20 working", 10)
        ),
        "Rate at 20 ms, instant handlers: at least 1.7× the best official SDK": lambda: ratio(
            "ours rate 20", best_official(max, "rate 20"), lambda times: times >= 1.7
        ),
        "CPU a message: at most a third of the best official SDK's": lambda: ratio(
            "ours cpu", best_official(min, "cpu"), lambda times: times <= 1 / 3
        ),
        "CPU a message: at most 0.75× the bare loop's": lambda: ratio(
            "ours cpu", "bare cpu", lambda times: times <= 0.75
        ),
        "Arrival to handler at half the top rate: 99th percentile under 1 ms": lambda: under(
            "arrival p99", 1, " ms"
        ),
        "Peak memory: under 25 MB": lambda: under("memory 1m", 25, " MB"),
        "Peak memory: the same (within 5%) after 1,000,000 messages as after 100,000": lambda: (
            ratio("memory 1m", "memory 100k", lambda times: times <= 1.05)
        ),
        "CPU a message grows by under half at each step of concurrency": lambda: growth(
            "concurrency", CONCURRENCY_STEPS
        ),
        "CPU a message grows by under half at each step of sessions": lambda: growth(
            "sessions", SESSION_STEPS
        ),
        "Telemetry that nothing listens to: under 5% of a CPU profile": lambda: under(
            "telemetry share", 5, "%"
        ),
        "A publisher that blocks for 100 ms: over 0.9× the rate without it": lambda: ratio(
            "publisher blocking", "publisher absent", lambda times: times > 0.9
        ),
        "The broker is ready in under 50 ms": lambda: under("broker ready", 50, " ms"),
        "The broker's CPU a message: at most the processor's": lambda: ratio(
            "ours broker cpu", "ours cpu", lambda times: times <= 1
        ),
    }


def judge(samples: Samples) -> Iterable[list[str]]:
    for target, verdict in targets(
        {name: median(values) for name, values in samples.items()}
    ).items():
        try:
            measured, met = verdict()
        except KeyError:
            yield [target, "", "not run"]
        else:
            yield [target, measured, "met" if met else "**missed**"]


def markdown(samples: Samples) -> str:
    def by_peer(columns: dict[str, str]) -> str:
        rows = (
            [name, *(spread(samples.get(f"{peer} {figure}")) for figure in columns)]
            for peer, name in PEERS.items()
            if f"{peer} cpu" in samples
        )
        return table(["Consumer", *columns.values()], rows)

    delays = {delay: f"{delay} ms" if delay else "Loopback" for delay in ROUND_TRIPS_MS}
    rates = {f"rate {delay}": name for delay, name in delays.items()}
    others = {
        "first 100k rate": "First 100,000 messages of a new process, messages a second",
        "arrival rate": "Half the top rate, messages a second",
        "arrival p50": "Arrival to handler at that rate, median, ms",
        "arrival p99": "Arrival to handler at that rate, 99th percentile, ms",
        "memory 100k": "Peak memory after 100,000 messages, MB",
        "memory 1m": "Peak memory after 1,000,000 messages, MB",
        **{
            f"concurrency {step} {figure}": f"Concurrency {step:,}, {unit} a message"
            for figure, unit in (("cpu", "CPU µs"), ("renewals", "renewals"))
            for step in CONCURRENCY_STEPS
        },
        **{
            f"sessions {step} cpu": f"{step:,} sessions, CPU µs a message" for step in SESSION_STEPS
        },
        "telemetry share": "Telemetry's share of a CPU profile, %",
        "publisher absent": "No metric publisher, messages a second",
        "publisher blocking": "A publisher that blocks for 100 ms, messages a second",
        "broker ready": "The broker's start, ms",
        "ours broker cpu": "The broker's CPU, µs a message",
        **{
            f"round trip {delay}": f"Measured round trip ({name.lower()}), ms"
            for delay, name in delays.items()
        },
    }
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    runs = min(map(len, samples.values()), default=0)
    sections = [
        (
            f"Measured on {len(os.sched_getaffinity(0))} cores ({model[1] if model else os.uname().machine}), which "
            f"the consumer and the broker share. Each figure is the median of {runs} runs, with the lowest and the highest.\n"
        ),
        "## Messages a second, by round trip\n",
        by_peer(rates | {"rate 20 working": "20 ms, 10 ms handlers"}),
        "## Cost on loopback\n",
        by_peer({"cpu": "CPU, µs a message", "memory": "Peak memory, MB"}),
        "## The processor and the broker alone\n",
        table(
            ["Measure", "Figure"],
            ([title, spread(samples[name])] for name, title in others.items() if name in samples),
        ),
        "## Targets\n",
        table(["Target", "Measured", "Result"], judge(samples)),
    ]
    return "\n".join(sections)
