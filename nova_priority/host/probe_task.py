"""The program of the probe's two tasks: ``probe_task.py CPU [BURNER_PID]``.

A task does nothing until a byte on its input tells it to, and then only for a
moment. It ends with its input. So it neither outlives the command that
started it, nor works on while that command is suspended.

It runs without ``site``, and imports only the standard library.
"""

import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import List, Tuple

#: Go to the CPU, and answer with an empty line.
PIN = b'p'
#: Sleep and wake, with and without the burner. The answer is a line of
#: samples, which are alone and beside the burner in turn.
WAKE = b'w'
#: Work without a pause beside the burner, and answer with one sample.
WORK = b'k'
# The high task gives these two to the burner.
_BURN = b'b'
_REST = b'r'

_WAKE_SECONDS = 0.1
_WORK_SECONDS = 0.05
_LONGEST_BURN_SECONDS = 1.0
# A kernel that lets the burner finish its time slice shows that only if the
# sleep is shorter than the slice. The lengths vary, to stay out of step with
# the kernel's tick.
_SLEEP_SECONDS = (0.0003, 0.0007, 0.0004, 0.0009, 0.0005)
# Long enough for the burner to see that it should rest.
_SETTLE_SECONDS = 0.001


def _spin(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def _stay_on(cpu: int) -> None:
    # A change of cpuset, or a CPU that goes offline, undoes the pinning.
    if os.sched_getaffinity(0) != {cpu}:
        sys.exit(f'it was moved off CPU {cpu}')


def _burn(cpu: int) -> None:
    end = time.monotonic() + _LONGEST_BURN_SECONDS
    while time.monotonic() < end and not select.select([0], [], [], 0)[0]:
        _stay_on(cpu)
        _spin(0.0002)


class _Meter:
    """Takes samples: what happened since the last one, in seconds."""

    def __init__(self, burner: str) -> None:
        self._own = os.open('/proc/self/schedstat', os.O_RDONLY)
        self._burner = os.open(f'/proc/{burner}/schedstat', os.O_RDONLY)
        self._last = self._read()

    def _read(self) -> 'Tuple[float, ...]':
        # The burner is not running while we are, so its figure is exact.
        return (
            time.monotonic(),
            time.process_time(),
            int(os.pread(self._own, 64, 0).split()[1]) / 1e9,
            int(os.pread(self._burner, 64, 0).split()[0]) / 1e9,
        )

    def sample(self) -> 'List[float]':
        before, self._last = self._last, self._read()
        return [new - old for new, old in zip(self._last, before)]

    def sleep(self, seconds: float) -> 'List[float]':
        self.sample()
        time.sleep(seconds)
        return self.sample()


def _wake(cpu: int, meter: _Meter, burner: int) -> 'List[List[float]]':
    """Wake alone and beside the burner in turn.

    EEVDF pays a task back for a wait, by letting it in at once for seconds
    afterwards. Waking on an empty CPU clears that credit, so the burner rests
    before each sample. A steady burner would hide all waits but the first.
    """
    samples: 'List[List[float]]' = []
    end = time.monotonic() + _WAKE_SECONDS
    while time.monotonic() < end:
        _stay_on(cpu)
        seconds = _SLEEP_SECONDS[len(samples) % len(_SLEEP_SECONDS)]
        time.sleep(_SETTLE_SECONDS)
        samples.append(meter.sleep(seconds))
        os.write(burner, _BURN)
        samples.append(meter.sleep(seconds))
        os.write(burner, _REST)
    return samples


def _work(cpu: int, meter: _Meter, burner: int) -> 'List[List[float]]':
    os.write(burner, _BURN)
    meter.sample()
    end = time.monotonic() + _WORK_SECONDS
    while time.monotonic() < end:
        _stay_on(cpu)
        _spin(0.002)
    sample = meter.sample()
    os.write(burner, _REST)
    return [sample]


def main(cpu: int, burner_pid: str = '') -> None:
    if burner_pid:
        meter = _Meter(burner_pid)
        burner = os.open(f'/proc/{burner_pid}/fd/0', os.O_WRONLY)
    for command in iter(lambda: os.read(0, 1), b''):
        if command == PIN:
            # A vCPU has the usual policy, whatever the operator's shell has.
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            os.sched_setaffinity(0, {cpu})
            print(flush=True)
        elif command == _BURN:
            _burn(cpu)
        elif command in (WAKE, WORK):
            turn = _wake if command == WAKE else _work
            samples = turn(cpu, meter, burner)
            print(*(','.join(map(str, each)) for each in samples), flush=True)


if __name__ == '__main__':
    try:
        main(int(sys.argv[1]), *sys.argv[2:])
    except OSError as error:
        sys.exit(str(error))
