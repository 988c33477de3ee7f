"""What a plain message costs on one worker thread, as callgrind counts it."""

import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from figures import Figures, Part, at_most
from processes import CONCURRENCY, Broker, Process, commands

# The difference between two backlogs leaves out starting and closing.
FEW, MANY = 2_000, 22_000
CALLS = {
    "allocations": ("malloc", "calloc", "realloc", "posix_memalign"),
    "clock reads": ("clock_gettime",),
}
CALL = re.compile(r"^cfn=(\w+).*\ncalls=(\d+)", re.MULTILINE)


def count(messages: int) -> Counter[str]:
    with tempfile.NamedTemporaryFile() as profile, Broker() as broker:
        broker.ask("fill", messages)
        callgrind = ["-q", "--tool=callgrind", "--compress-strings=no"]
        with Process(
            "valgrind",
            *(*callgrind, f"--callgrind-out-file={profile.name}"),
            *(*commands["ours-peer"], CONCURRENCY, 0),
            connection_string=broker.connection_string,
            TOKIO_WORKER_THREADS="1",
        ) as consumer:
            broker.ask("drained")
            consumer.ask("close")
            consumer.child.wait()
        text = Path(profile.name).read_text()
    counts = Counter(instructions=int(re.search(r"^summary: (\d+)", text, re.MULTILINE)[1]))
    for function, calls in CALL.findall(text):
        counts.update({name: int(calls) for name, among in CALLS.items() if function in among})
    return counts


def measure(_: str) -> Figures:
    if valgrind := shutil.which("valgrind"):
        commands["valgrind"] = [valgrind]
        for name, total in (count(MANY) - count(FEW)).items():
            yield name, total / (MANY - FEW)


PART = Part(
    measure,
    most_runs=1,
    titles={name: f"{name.capitalize()} a message" for name in ("instructions", *CALLS)},
    targets={
        "Instructions a message: at most 22,000": at_most("instructions", 22_000, ""),
        "Allocations a message: at most 8": at_most("allocations", 8, ""),
        "Clock reads a message: at most 4": at_most("clock reads", 4, ""),
    },
)
