"""Turns samples into tables, and judges each target by the medians."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

from figures import PEERS, Samples, spread
from parts import PARTS


def section(heading: str, header: list[str], rows: Iterable[list[str]]) -> Iterator[str]:
    """A table under its heading, or nothing if it has no rows."""
    if rows := list(rows):
        yield f"## {heading}\n"
        yield "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def comparisons(samples: Samples) -> Iterator[str]:
    for part in PARTS.values():
        for heading, columns in part.comparisons.items():
            taken = {
                peer: [samples.get(f"{peer} {figure}") for figure in columns] for peer in part.peers
            }
            rows = ([PEERS[peer], *map(spread, runs)] for peer, runs in taken.items() if any(runs))
            yield from section(heading, ["Client", *columns.values()], rows)


def other_figures(samples: Samples) -> Iterator[list[str]]:
    for part in PARTS.values():
        for name, title in part.titles.items():
            if name in samples:
                yield [title, spread(samples[name])]


def verdicts(samples: Samples) -> Iterator[list[str]]:
    medians = {name: median(values) for name, values in samples.items()}
    for part in PARTS.values():
        for title, target in part.targets.items():
            try:
                measured, met = target(medians)
            except KeyError:
                yield [title, "", "not run"]
            else:
                yield [title, measured, "met" if met else "**missed**"]


def markdown(samples: Samples) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    runs = max(map(len, samples.values()), default=0)
    machine = (
        f"Measured on {len(os.sched_getaffinity(0))} cores ({model[1] if model else os.uname().machine}), which "
        f"the client and the broker share. Each figure is the median of up to {runs} runs, with the lowest and the highest.\n"
        "One without a range was taken once.\n"
    )
    alone = "Figures without a peer"
    return "\n".join(
        [
            machine,
            *comparisons(samples),
            *section(alone, ["Measure", "Figure"], other_figures(samples)),
            *section("Targets", ["Target", "Measured", "Result"], verdicts(samples)),
        ]
    )
