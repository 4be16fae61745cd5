"""Cores, child processes and the page cache."""

import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLED = ROOT / "target/perf"
LOOPBACK = "127.0.0.1"
CORES = frozenset(os.sched_getaffinity(0))
# The same split as `streamflow bench` makes for itself.
BROKER_CORE, LOAD_CORE = frozenset({min(CORES)}), frozenset({max(CORES)})
WAIT_SECONDS_MAX = 120
RUN_SECONDS_MAX = 900

Command = Sequence[str | int | Path]


class Failure(Exception):
    """A step did not work. The message says which, and why."""


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def pinned(cores: frozenset[int], command: Command) -> list[str]:
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)]


@contextmanager
def child(
    command: Command, cores: frozenset[int], stdout: int, stderr: int
) -> Iterator["subprocess.Popen[str]"]:
    """Starts a process that ends with the block, or with this process if that is killed."""
    words = ["setpriv", "--pdeathsig=KILL", *pinned(cores, command)]
    with subprocess.Popen(words, stdout=stdout, stderr=stderr, text=True, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


def run(command: Command, cores: frozenset[int] = CORES) -> str:
    """Returns the command's output."""
    with child(command, cores, subprocess.PIPE, subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(timeout=RUN_SECONDS_MAX)
        except subprocess.TimeoutExpired as error:
            raise Failure(str(error)) from error
    if process.returncode != 0:
        raise Failure(f"{command[0]} ended with {process.returncode}: {(errors or output)[-2000:]}")
    return output


@contextmanager
def server(command: Command, port: int, log: Path) -> Iterator["subprocess.Popen[str]"]:
    """Starts a broker on its core, and waits until it listens."""
    with log.open("w") as out, child(command, BROKER_CORE, out.fileno(), out.fileno()) as process:

        def listens() -> bool:
            if process.poll() is not None:
                raise Failure(f"{command[0]} did not start: {log.read_text()[-2000:]}")
            with socket.socket() as probe:
                return probe.connect_ex((LOOPBACK, port)) == 0

        wait_until(listens, f"{command[0]} to listen")
        yield process


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS_MAX
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"waited {WAIT_SECONDS_MAX} s for {what}")
        time.sleep(0.02)


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [bound.getsockname()[1] for bound in sockets]
    for bound in sockets:
        bound.close()
    return ports


def cpu_seconds(pid: int) -> float:
    """Of all threads, from the clock that clock_getcpuclockid(3) gives."""
    return time.clock_gettime(~pid << 3 | 2)


def reset_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak_memory_megabytes(pid: int) -> float:
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) * 1024 / 1e6


def priming_command(directory: Path, written_bytes: int) -> str:
    """Writes and deletes a file, so that a virtual machine holds the memory that a run will use."""
    file = shlex.quote(str(directory / "primer"))
    mebibytes = written_bytes * 3 // 2 >> 20
    return f"dd if=/dev/zero of={file} bs=1M count={mebibytes} status=none && rm {file}"


def chilling_command(directory: Path) -> str:
    """Drops the files under a directory from the page cache. `nocache` is posix_fadvise."""
    path = shlex.quote(str(directory))
    drop = "dd if={} iflag=nocache count=0 status=none"
    return f"sync -f {path} && find {path} -ignore_readdir_race -type f -exec {drop} ';'"
