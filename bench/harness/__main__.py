"""Runs the parts of the benchmark, and prints their figures as Markdown."""

import argparse
import contextlib
import json
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import chart
import parts
import report

ROOT = Path(__file__).resolve().parents[2]
PARTS = ("peers", "arrival", "memory", "scaling", "publisher", "profile")


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="+", choices=parts.PEERS, default=list(parts.PEERS))
    parser.add_argument(
        "--runs", type=int, default=5, help="how often to run each part (default: 5)"
    )
    parser.add_argument(
        "--keep",
        action="store_true",
        help="keep the last run's figures for whatever is not measured now",
    )
    parser.add_argument(
        "--publish", action="store_true", help="rewrite the figures and the chart in docs/"
    )
    parser.add_argument("--list-programs", action="store_true", help=argparse.SUPPRESS)
    # Standard output is for results, which `bench/run` reads.
    with contextlib.redirect_stdout(sys.stderr):
        return parser.parse_args()


def measure(options: argparse.Namespace) -> dict[str, list[float]]:
    """Takes the parts in turns, so that a slow spell of the machine is spread over all of them."""
    samples = defaultdict(list)
    started = time.monotonic()
    for run in range(1, options.runs + 1):
        for part in options.parts:
            figures = parts.peers(options.peers) if part == "peers" else getattr(parts, part)()
            for name, value in figures:
                samples[name].append(value)
                print(
                    f"{time.monotonic() - started:4.0f} s  run {run}  {name}: {value:.2f}",
                    file=sys.stderr,
                )
    return samples


def main() -> None:
    options = read_options()
    if options.list_programs:
        print(*dict.fromkeys(["ours", *(options.peers if "peers" in options.parts else [])]))
        return

    saved = ROOT / "target/bench/samples.json"
    samples = json.loads(saved.read_text()) if options.keep and saved.exists() else {}
    samples |= measure(options)
    saved.parent.mkdir(parents=True, exist_ok=True)
    saved.write_text(json.dumps(samples, indent=1))
    markdown, drawing = report.markdown(samples), chart.svg(samples)
    saved.with_name("performance.svg").write_text(drawing)
    print(markdown)
    if options.publish:
        page = ROOT / "docs/performance.md"
        page.with_suffix(".svg").write_text(drawing)
        figures = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- end of figures -->)", re.DOTALL)
        page.write_text(figures.sub(lambda _: markdown, page.read_text()))


main()
