"""Runs the parts of the benchmark, and prints their figures as Markdown."""

import argparse
import contextlib
import json
import os
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import chart
import processes
import report
from figures import PEERS, Samples
from parts import PARTS

ROOT = Path(__file__).resolve().parents[2]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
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
    parser.add_argument(
        "--measure", type=Path, metavar="FILE", help="use this build of `measure`, and make none"
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="another build of `measure`, to compare with"
    )
    parser.add_argument("--no-build", action="store_true", help="run what was last built")
    parser.add_argument("--list-programs", action="store_true", help=argparse.SUPPRESS)
    # Standard output is for results, which `bench/run` reads.
    with contextlib.redirect_stdout(sys.stderr):
        return parser.parse_args()


def chosen(options: argparse.Namespace) -> list[tuple[str, str]]:
    """The part and the peer of each measurement."""
    return [
        (part, peer)
        for part in options.parts
        if part != "baseline" or options.baseline
        for peer in PARTS[part].peers
        if peer in options.peers
    ]


def measure(options: argparse.Namespace) -> Samples:
    """Takes the parts in turns, so that a slow spell of the machine is spread over all of them."""
    samples = defaultdict(list)
    started = time.monotonic()
    for run in range(1, options.runs + 1):
        for part, peer in chosen(options):
            for name, value in PARTS[part].measure(peer):
                samples[name].append(value)
                print(
                    f"{time.monotonic() - started:4.0f} s  run {run}  {name}: {value:.2f}",
                    file=sys.stderr,
                )
    return samples


def main() -> None:
    options = read_options()
    if options.list_programs:
        programs = [
            *([] if options.measure else ["measure"]),
            *(peer for _, peer in chosen(options)),
        ]
        print(*([] if options.no_build else dict.fromkeys(programs)))
        return

    built = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "release/measure")
    processes.use_builds(options.measure or built, options.baseline)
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
