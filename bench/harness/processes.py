"""The broker and the consumers as child processes, and a timed window over the two."""

import json
import os
import re
import select
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

CONCURRENCY = 64
REPLY_SECONDS = 120

# The command of each program that is not a peer's in the tools folder.
commands: dict[str, list[object]] = {}


def use_builds(measure: Path, baseline: Path | None) -> None:
    commands["measure"] = [measure]
    commands["ours-consumer"] = [measure, "processor"]
    commands["bare-consumer"] = [measure, "bare"]
    commands["baseline-consumer"] = [baseline, "processor"]


def warm_up_seconds(peer: str) -> float:
    """Compilers that run alongside the program need longer to finish their work."""
    return {"java": 10.0, "dotnet": 5.0, "javascript": 1.5}.get(peer, 0.3)


class Process:
    """A program that `bench/run` built. It is killed when its `with` block ends."""

    def __init__(self, program: str, *arguments: object, connection_string: str = "") -> None:
        self.name = program
        # Another process, without which this one would never answer.
        self.dependent: Process | None = None
        command = commands.get(program) or [Path(os.environ["SERVICEBUS_TOOLS"], "bin", program)]
        self.child = subprocess.Popen(
            [*map(str, command), *map(str, arguments)],
            env=os.environ | {"SERVICEBUS_CONNECTION_STRING": connection_string},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.communicate()

    def read_line(self) -> str:
        deadline = time.monotonic() + REPLY_SECONDS
        while not select.select([self.child.stdout], [], [], 1)[0]:
            if self.dependent and (status := self.dependent.child.poll()) is not None:
                raise EOFError(f"{self.dependent.name} ended with status {status}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} gave no answer in {REPLY_SECONDS} s")
        if not (line := self.child.stdout.readline()):
            raise EOFError(f"{self.name} ended with status {self.child.wait()}")
        return line.strip()

    def ask(self, *words: object) -> dict[str, float]:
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
    """What happened between two completions at the broker. CPU is in microseconds a message."""

    rate: float
    cpu: float
    broker_cpu: float
    renewals: float


class Broker(Process):
    """Our broker with the queue "bench". `src/bin/measure/broker.rs` lists its commands."""

    def __init__(self, *options: object) -> None:
        started = time.perf_counter()
        super().__init__("measure", "broker", *options)
        self.connection_string = self.read_line()
        self.ready_ms = (time.perf_counter() - started) * 1000
        self.expected_rate = 20_000.0
        self.allows_redelivery = False

    def consumer(self, peer: str, concurrency: int, work_ms: int, *options: object) -> Process:
        arguments = (concurrency, work_ms, *options)
        program = f"{peer}-consumer"
        self.dependent = Process(program, *arguments, connection_string=self.connection_string)
        return self.dependent

    def run(self, *arguments: object) -> float:
        """Runs `measure` against this broker, for the one figure that it prints."""
        with Process("measure", *arguments, connection_string=self.connection_string) as program:
            return float(program.read_line())

    def window(self, consumer: Process, seconds: float, lead_in: float = 0.1) -> Window:
        """Measures with a backlog that is made beforehand, and again if the backlog ran out."""

        def sample() -> dict[str, float]:
            ledger = self.ask("next-completion")
            clocks = {"cpu": consumer.cpu_seconds(), "broker_cpu": self.cpu_seconds()}
            return ledger | clocks

        while True:
            self.ask("fill", int(self.expected_rate * (seconds + lead_in) * 1.6) + 20_000)
            time.sleep(lead_in)
            first = sample()
            time.sleep(seconds)
            last = sample()
            if last["available"] > 0:
                break
            self.expected_rate *= 3
        change = {name: last[name] - first[name] for name in last}
        if change["failed"] and not self.allows_redelivery:
            raise RuntimeError(f"{consumer.name} lost or abandoned messages: {last}")
        messages = change["completed"]
        self.expected_rate = messages / change["seconds"]
        return Window(
            rate=self.expected_rate,
            cpu=change["cpu"] * 1e6 / messages,
            broker_cpu=change["broker_cpu"] * 1e6 / messages,
            renewals=change["renewals"] / messages,
        )
