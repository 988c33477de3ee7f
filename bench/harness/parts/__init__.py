"""The parts of the benchmark, in the order in which they are run and reported."""

from importlib import import_module

from figures import Part

NAMES = (
    "peers",
    "counts",
    "tls",
    "baseline",
    "prefetch",
    "sending",
    "cancelling",
    "atomic",
    "outbox",
    "releases",
    "startup",
    "failures",
    "arrival",
    "memory",
    "scaling",
    "publisher",
    "profile",
    "pipe",
    "bulk",
    "tenfold",
    "tuning",
)
PARTS: dict[str, Part] = {name: import_module(f"parts.{name}").PART for name in NAMES}
