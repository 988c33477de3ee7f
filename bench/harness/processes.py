"""The broker and its clients as child processes, and a timed window over the two.

Every peer's program takes its concurrency, its handler's milliseconds, and one mode:

--prefetch N        completes the messages of the queue "bench", holding N more than it works on
--send N            sends to the topic "sink", in batches of N or, for 1, singly
--release-sessions  takes one message from each session (.NET and Java)
--atomic            completes and sends to two queues in one transaction (.NET and Java)

Over TLS, `TLS_ADDRESS` repeats the broker's host and port, and `SSL_CERT_FILE` is its certificate.
"""

import json
import os
import re
import select
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CONCURRENCY = 64
# At 20 ms, messages come in 50 bursts a second, so one burst more or less is 2% of a second's count.
DISTANT_SECONDS = 4.0
REPLY_SECONDS = 120
PREFETCH = {
    "dotnet": 256,
    "java": 64,
    "javascript": 64,
    "go": 256,
    "python": 256,
    "azservicebus": 256,
}

Ledger = dict[str, float]

# The command of each program that is not a peer's in the tools folder.
commands: dict[str, list[object]] = {}


def use_builds(measure: Path, baseline: Path | None) -> None:
    commands["measure"] = [measure]
    commands["servicebus"] = [measure.with_name("servicebus")]
    commands["ours-peer"] = commands["auto-peer"] = [measure, "processor"]
    commands["bare-peer"] = [measure, "bare"]
    commands["baseline-peer"] = [baseline, "processor"]


def best_settings(peer: str) -> list[object]:
    """For another's client, the prefetch at which the part `tuning` found it fastest."""
    if peer in PREFETCH:
        return ["--prefetch", PREFETCH[peer]]
    return ["--auto-prefetch"] if peer == "auto" else []


def warm_up_seconds(peer: str) -> float:
    """Compilers that run alongside the program need longer to finish their work."""
    return {"java": 10.0, "dotnet": 5.0, "javascript": 1.5}.get(peer, 0.3)


class Process:
    """A program that `bench/run` built. It is killed when its `with` block ends."""

    def __init__(
        self, program: str, *arguments: object, connection_string: str = "", **variables: str
    ) -> None:
        self.name = program
        self.is_wanted = True
        # Another process, without which this one would never answer.
        self.dependent: Process | None = None
        command = commands.get(program) or [Path(os.environ["SERVICEBUS_TOOLS"], "bin", program)]
        self.child = subprocess.Popen(
            [*map(str, command), *map(str, arguments)],
            env=os.environ | {"SERVICEBUS_CONNECTION_STRING": connection_string} | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.is_wanted = False
        self.child.kill()
        self.child.communicate()

    def read_line(self) -> str:
        deadline = time.monotonic() + REPLY_SECONDS
        while not select.select([self.child.stdout], [], [], 1)[0]:
            other = self.dependent
            if other and other.is_wanted and (status := other.child.poll()):
                raise EOFError(f"{other.name} ended with status {status}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} gave no answer in {REPLY_SECONDS} s")
        if not (line := self.child.stdout.readline()):
            raise EOFError(f"{self.name} ended with status {self.child.wait()}")
        return line.strip()

    def ask(self, *words: object) -> Ledger:
        print(*words, file=self.child.stdin, flush=True)
        return json.loads(self.read_line())

    def cpu_seconds(self) -> float:
        """User and system time, to the nanosecond: this is Linux's `clock_getcpuclockid`."""
        return time.clock_gettime(~self.child.pid << 3 | 2)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


@dataclass(frozen=True)
class Window:
    """What happened between two completions, or two sends, at the broker. CPU is in microseconds a message."""

    rate: float
    cpu: float
    broker_cpu: float
    renewals: float

    @classmethod
    def of(cls, change: Ledger, messages: float) -> Self:
        return cls(
            rate=messages / change["seconds"],
            cpu=change["cpu"] * 1e6 / messages,
            broker_cpu=change["broker_cpu"] * 1e6 / messages,
            renewals=change["renewals"] / messages,
        )


class Broker(Process):
    """Our broker with the queue "bench". `src/broker.rs` lists its commands."""

    def __init__(self, *options: object) -> None:
        started = time.perf_counter()
        super().__init__("measure", "broker", *options)
        self.connection_string = self.read_line()
        self.ready_ms = (time.perf_counter() - started) * 1000
        self.expected_rate = 20_000.0
        self.allows_redelivery = False
        self.variables: dict[str, str] = {}

    def consumer(self, peer: str, concurrency: int, work_ms: int, *options: object) -> Process:
        return self.client(f"{peer}-peer", concurrency, work_ms, *(options or best_settings(peer)))

    def client(self, program: str, *arguments: object) -> Process:
        self.dependent = Process(
            program, *arguments, connection_string=self.connection_string, **self.variables
        )
        return self.dependent

    def run(self, *arguments: object) -> float:
        """Runs `measure` against this broker, for the one figure that it prints."""
        with self.client("measure", *arguments) as program:
            return float(program.read_line())

    def window(self, consumer: Process, seconds: float, lead_in: float = 0.1) -> Window:
        """Measures with a backlog that is made beforehand, and again if the backlog ran out."""
        while True:
            self.ask("fill", int(self.expected_rate * (seconds + lead_in) * 1.6) + 20_000)
            time.sleep(lead_in)
            last, change = self.watch(consumer, "next-completion", seconds)
            if last["available"] > 0:
                break
            self.expected_rate *= 3
        if change["failed"] and not self.allows_redelivery:
            raise RuntimeError(f"{consumer.name} lost or abandoned messages: {last}")
        window = Window.of(change, change["completed"])
        self.expected_rate = window.rate
        return window

    def warm_up(self, consumer: Process, seconds: float) -> None:
        """In short steps, so that a guess at the rate that is too low costs little time."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.window(consumer, min(max(left, 0.2), 1.0), lead_in=0)

    def sending_window(self, sender: Process, seconds: float) -> Window:
        _, change = self.watch(sender, "next-send", seconds)
        return Window.of(change, change["sent"])

    def watch(self, client: Process, edge: str, seconds: float) -> tuple[Ledger, Ledger]:
        """The ledger and the CPU clocks after about so long, and how they have changed."""

        def sample() -> Ledger:
            return self.ask(edge) | {"cpu": client.cpu_seconds(), "broker_cpu": self.cpu_seconds()}

        first = sample()
        time.sleep(seconds)
        last = sample()
        return last, {name: last[name] - first[name] for name in last}


@contextmanager
def tls_broker() -> Iterator[Broker]:
    with tempfile.NamedTemporaryFile() as pem, Broker("--tls", pem.name) as broker:
        address = re.search(r"sb://([^/;]+)", broker.connection_string)[1]
        broker.variables = {"TLS_ADDRESS": address} | dict.fromkeys(
            ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"), pem.name
        )
        yield broker
