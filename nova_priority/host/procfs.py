"""What ``/proc`` says about the host's CPUs, processes and threads.

A process may end at any moment: each reader then returns None or nothing.
"""

import contextlib
import os
import signal
from typing import Dict, List, NamedTuple, Optional

_TICKS_PER_SECOND = os.sysconf('SC_CLK_TCK')
_FATAL_SIGNALS = 1 << signal.SIGTERM - 1 | 1 << signal.SIGKILL - 1
_PF_KTHREAD = 0x00200000


class Schedstat(NamedTuple):
    """Seconds that a thread has run, and has waited for a CPU."""

    run: float
    wait: float


class Process(NamedTuple):
    """Tells a process from any other that has had its id."""

    pid: int
    name: str
    #: Clock ticks since boot.
    start: int
    #: Whether it is a thread of the kernel, which no user can feign.
    is_kernel: bool


def read(path: str) -> Optional[bytes]:
    """Return the first page of a kernel file, or None if it has gone."""
    # This costs half as much as open(), which matters with thousands of
    # threads.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError):
        return None


def idle_seconds() -> float:
    """Return how long the host's CPUs have been idle, in all.

    The kernel measures idle time exactly, while it only samples busy time.
    """
    idle, iowait = (read('/proc/stat') or b'').split(None, 6)[4:6]
    return (int(idle) + int(iowait)) / _TICKS_PER_SECOND


def idle_seconds_by_cpu() -> Dict[int, float]:
    """Return how long each online CPU has been idle."""
    with open('/proc/stat', 'rb') as file:
        # The first line has the sums, and a line for each CPU follows.
        rows = [line.split() for line in file if line.startswith(b'cpu')][1:]
    return {
        int(row[0][3:]): (int(row[4]) + int(row[5])) / _TICKS_PER_SECOND
        for row in rows
    }


def has_schedstat() -> bool:
    """Tell whether the kernel counts how long threads wait."""
    return os.path.exists('/proc/self/schedstat')


def schedstat(pid: int, tid: int) -> Optional[Schedstat]:
    """Return a thread's times. A wait is counted only when it ends."""
    text = read(f'/proc/{pid}/task/{tid}/schedstat')
    if not text:
        return None
    run, wait, _ = text.split()
    return Schedstat(int(run) / 1e9, int(wait) / 1e9)


class RunClock:
    """Reads how long a thread has run.

    It costs a third as much as ``schedstat``, because it keeps the file open.
    """

    def __init__(self, pid: int, tid: int) -> None:
        path = f'/proc/{pid}/task/{tid}/schedstat'
        self._descriptor: Optional[int] = None
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            self._descriptor = os.open(path, os.O_RDONLY)

    def read(self) -> Optional[float]:
        if self._descriptor is None:
            return None
        try:
            return int(os.pread(self._descriptor, 64, 0).split()[0]) / 1e9
        except ProcessLookupError:
            return None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _stat(path: str) -> List[bytes]:
    """Return the fields after the name, which may itself hold spaces."""
    return (read(path) or b'').rpartition(b')')[2].split(None, 13)


def process(folder: str) -> Optional[Process]:
    """Return the process that has this folder in ``/proc``."""
    head, _, tail = (read(f'{folder}/stat') or b'').rpartition(b')')
    if not head:
        return None
    pid, _, name = head.partition(b' (')
    fields = tail.split(None, 20)
    is_kernel = bool(int(fields[6]) & _PF_KTHREAD)
    return Process(int(pid), os.fsdecode(name), int(fields[19]), is_kernel)


def cgroups(folder: str) -> Dict[str, str]:
    """Return a process's cgroup by v1 controller, with '' for cgroup v2."""
    lines = os.fsdecode(read(f'{folder}/cgroup') or b'').splitlines()
    rows = (line.split(':', 2) for line in lines)
    return {name: path for _, names, path in rows for name in names.split(',')}


def cpu_seconds(pid: int) -> Optional[float]:
    """Return the CPU time of all of a process's threads."""
    fields = _stat(f'/proc/{pid}/stat')
    if not fields:
        return None
    return (int(fields[11]) + int(fields[12])) / _TICKS_PER_SECOND


def is_runnable(pid: int, tid: int) -> bool:
    """Tell whether a thread is on a CPU, or waiting for one."""
    return _stat(f'/proc/{pid}/task/{tid}/stat')[:1] == [b'R']


def threads(pid: int) -> List[int]:
    try:
        return [int(tid) for tid in os.listdir(f'/proc/{pid}/task')]
    except (FileNotFoundError, ProcessLookupError):
        return []


def is_told_to_end(pid: int) -> bool:
    """Tell whether a process has yet to act on SIGTERM or SIGKILL."""
    status = read(f'/proc/{pid}/status') or b''
    pending = status.partition(b'\nShdPnd:')[2].partition(b'\n')[0]
    return bool(pending and int(pending, 16) & _FATAL_SIGNALS)
