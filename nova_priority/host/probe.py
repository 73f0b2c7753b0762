"""Run a high task beside a low burner on one CPU, and time them."""

import contextlib
import os
import pathlib
import select
import subprocess
import sys
import tempfile
import time
from typing import Callable, Iterator, List

from nova_priority import files
from nova_priority import priority
from nova_priority import yielding
from nova_priority.host import cgroups
from nova_priority.host import daemons
from nova_priority.host import partitions as host_partitions
from nova_priority.host import probe_task
from nova_priority.host import systemd
from nova_priority.host import writer

#: Of its cgroups. Neither the agent nor libvirt takes it for a VM's.
NAME = 'nova-priority-probe'
LOCK = f'{daemons.RUN_DIR}/probe.lock'
#: In each, the high task has a turn of waking and a turn of working.
ROUNDS = 7
#: On a CPU where too few wake-ups meet the burner, waking goes on this long.
MOST_ROUNDS = 40

_WEIGHTS_UNIT = 'nova-priority-weights.service'
_PATIENCE_SECONDS = 30
# It removes the cgroups when its input ends, which it also does if we are
# killed. A cgroup can go only after its task has.
_JANITOR = """
read -r _
for group; do
    tries=600
    until rmdir "$group" || [ ! -d "$group" ] || [ $((tries -= 1)) = 0 ]; do
        sleep 0.05
    done
done
"""


class Interrupted(Exception):
    """The measurement could not begin, or could not go on."""


def partitions_exist(partitions: host_partitions.Partitions) -> bool:
    tops = [partitions.mounts.require('cpu').path]
    if partitions.slices:
        # On v1, a slice without a weight is only in systemd's own hierarchy.
        tops.append(partitions.root / 'sys/fs/cgroup/systemd')
    return all(
        any((top / partitions.name(vm_class)).is_dir() for top in tops)
        for vm_class in priority.ALL
    )


def start_slices(partitions: host_partitions.Partitions) -> None:
    """Start the two slices, and wait for the unit that they pull in."""
    systemd.start(*map(partitions.name, priority.ALL))
    end = time.monotonic() + _PATIENCE_SECONDS
    while _WEIGHTS_UNIT in writer.run(['systemctl', 'list-jobs', '--full']):
        if time.monotonic() > end:
            raise Interrupted(f'{_WEIGHTS_UNIT} is still starting')
        time.sleep(0.1)


def throttled_periods(partitions: host_partitions.Partitions) -> int:
    """Return how often the low partition has run into its cap."""
    stat = partitions.path(priority.LOW, 'cpu') / 'cpu.stat'
    words = (cgroups.read(stat) or '').split()
    return int(dict(zip(words[::2], words[1::2])).get('nr_throttled', 0))


@contextlib.contextmanager
def lock(root: pathlib.Path) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(files.lock(root / LOCK))
        except BlockingIOError:
            raise Interrupted('another probe is running') from None
        yield descriptor


def measure(
    partitions: host_partitions.Partitions,
    cpu: int,
    locked: int,
    guard: Callable[[], None],
) -> yielding.Measurement:
    """Measure for about two seconds, and leave nothing behind.

    :param locked: the descriptor that :func:`lock` gave.
    :param guard: called before each turn. It raises to end the measurement.
    """
    found = yielding.Measurement([], [], [])
    with contextlib.ExitStack() as stack:
        if not partitions.slices:
            stack.enter_context(_cgroups(partitions, locked))
        board = stack.enter_context(
            tempfile.TemporaryFile(dir=str(partitions.root / daemons.RUN_DIR))
        )
        board.truncate(probe_task.BOARD_BYTES)
        shared = [str(cpu), f'/proc/{os.getpid()}/fd/{board.fileno()}']
        burner = stack.enter_context(_task(partitions, priority.LOW, shared))
        high = stack.enter_context(
            _task(
                partitions, priority.HIGH, [*shared, str(burner.process.pid)]
            )
        )
        for number in range(MOST_ROUNDS):
            guard()
            if number < ROUNDS:
                found.working.extend(high.ask(probe_task.WORK))
                guard()
            elif (
                yielding.summarise(found).wake_ups >= yielding.FEWEST_WAKE_UPS
            ):
                break
            samples = high.ask(probe_task.WAKE)
            found.alone.extend(samples[::2])
            found.beside.extend(samples[1::2])
        guard()
    return found


class _Task:
    def __init__(self, vm_class: str, command: List[str]) -> None:
        self._name = f'the {vm_class} task'
        self.process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def ask(self, command: bytes) -> List[yielding.Sample]:
        assert self.process.stdin and self.process.stdout
        try:
            self.process.stdin.write(command)
        except BrokenPipeError:
            raise self._ended() from None
        output, line = self.process.stdout, b''
        while not line.endswith(b'\n'):
            if not select.select([output], [], [], _PATIENCE_SECONDS)[0]:
                raise Interrupted(f'{self._name} got no CPU time')
            more = output.read(65536)
            if not more:
                raise self._ended()
            line += more
        return [
            yielding.Sample(*map(float, each.split(b',')))
            for each in line.split()
        ]

    def _ended(self) -> Interrupted:
        assert self.process.stderr
        why = self.process.stderr.read().decode(errors='replace').strip()
        return Interrupted(f'{self._name} ended: {why or "it was killed"}')


@contextlib.contextmanager
def _task(
    partitions: host_partitions.Partitions,
    vm_class: str,
    arguments: List[str],
) -> Iterator[_Task]:
    command = [sys.executable, '-I', '-S', probe_task.__file__, *arguments]
    if partitions.slices:
        # systemd removes a scope when its task has ended. The weight is the
        # default one, and makes it hand the controller down, as for a VM.
        command[:0] = [
            *('systemd-run', '--quiet', '--scope', '--property=CPUWeight=100'),
            f'--slice={partitions.name(vm_class)}',
            f'--unit={NAME}-{vm_class}-{os.getpid()}',
        ]
    task = _Task(vm_class, command)
    with task.process:
        try:
            pid = str(task.process.pid)
            cpusets = partitions.mounts.controllers.get('cpuset')
            if cpusets and cpusets.version == 1:
                # Our own cpuset may lack the dedicated CPUs.
                writer.put(cpusets.path / 'cgroup.procs', pid)
            if not partitions.slices:
                writer.put(_group(partitions, vm_class) / 'cgroup.procs', pid)
            task.ask(probe_task.PIN)
            yield task
        finally:
            task.process.kill()


def _group(
    partitions: host_partitions.Partitions, vm_class: str
) -> pathlib.Path:
    return partitions.path(vm_class, 'cpu') / NAME


@contextlib.contextmanager
def _cgroups(
    partitions: host_partitions.Partitions, locked: int
) -> Iterator[None]:
    """Make a cgroup in each partition.

    On v2, a task in the partition itself would keep VMs from starting there.
    """
    groups = [_group(partitions, vm_class) for vm_class in priority.ALL]
    with subprocess.Popen(
        ['/bin/sh', '-c', _JANITOR, NAME, *map(str, groups)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # It holds the lock too, so it cannot remove the next probe's cgroups.
        pass_fds=[locked],
        start_new_session=True,
    ):
        for group in groups:
            group.mkdir(exist_ok=True)
        yield
