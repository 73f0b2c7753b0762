"""The program of the probe's two tasks: ``CPU BOARD [BURNER_PID]``.

A task does nothing until a byte on its input tells it to, and then only for a
moment. It ends with its input. So it neither outlives the command that
started it, nor works on while that command is suspended.

It runs without ``site``, and imports only the standard library.
"""

import mmap
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, Tuple

    #: The fields of ``yielding.Sample``.
    Sample = Tuple[float, ...]

#: Go to the CPU, and answer with an empty line.
PIN = b'p'
#: Sleep and wake. The answer is a line of samples, which are alone and beside
#: the burner in turn.
WAKE = b'w'
#: Work without a pause beside the burner, and answer with one sample.
WORK = b'k'
# The high task gives this one to the burner.
_BURN = b'b'

#: The board is a file that both tasks map. It holds three times.
BOARD_BYTES = 3 * 8
_BURN_FROM, _BURN_UNTIL, _LAST_BURNED = range(3)

_WAKE_UPS = 50
_REST_SECONDS = 0.001
# How long before the high task the burner wakes. It must be well within its
# time slice by then. A slow CPU needs more than the least to get it going.
_LEAST_HEAD_START, _MOST_HEAD_START = 0.0004, 0.0015
_HEAD_START_STEP = 0.0001
# The longest that a turn of waking lasts, and that the burner runs unasked.
_MOMENT_SECONDS = 0.5
# Work is counted in steps, which still last several ticks if the CPU is an
# emulated one that often stands still.
_STEP_SECONDS = 0.002
_WARM_UP_STEPS = 20
_WORK_STEPS = 25


def _stay_on(cpu: int) -> None:
    # A change of cpuset, or a CPU that goes offline, undoes the pinning.
    if os.sched_getaffinity(0) != {cpu}:
        sys.exit(f'it was moved off CPU {cpu}')


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))


def _burn(cpu: int, board: 'Any') -> None:
    _sleep_until(board[_BURN_FROM])
    while True:
        _stay_on(cpu)
        now = time.monotonic()
        if not board[_BURN_FROM] <= now < board[_BURN_UNTIL]:
            return
        board[_LAST_BURNED] = now


class _High:
    def __init__(self, cpu: int, board: 'Any', burner: str) -> None:
        self._cpu = cpu
        self._board = board
        self._head_start = _LEAST_HEAD_START
        self._burner = os.open(f'/proc/{burner}/fd/0', os.O_WRONLY)
        self._schedstats = [
            os.open(f'/proc/{pid}/schedstat', os.O_RDONLY)
            for pid in ('self', burner)
        ]

    def wake(self) -> 'Iterator[Sample]':
        """Wake alone, and then just after the burner has woken.

        That is the worst case. EEVDF pays a task back for a wait, by letting
        it in at once until the CPU is next empty. So a steady burner would
        hide all waits but the first.
        """
        end = time.monotonic() + _MOMENT_SECONDS
        for _ in range(_WAKE_UPS):
            _stay_on(self._cpu)
            before = self._times()
            time.sleep(_REST_SECONDS)
            yield self._sample(before)

            start = time.monotonic() + _REST_SECONDS
            self._start_burner(start)
            before = self._times()
            _sleep_until(start + self._head_start)
            self._stop_burner()
            yield self._sample(before, start)
            self._adjust_head_start(self._board[_LAST_BURNED] >= start)
            if time.monotonic() > end:
                return

    def work(self) -> 'Iterator[Sample]':
        self._start_burner(time.monotonic())
        # A task that has slept goes first for a while, whatever its weight.
        self._spin(_WARM_UP_STEPS)
        halves = []
        for _ in range(2):
            before = self._times()
            self._spin(_WORK_STEPS)
            halves.append(self._sample(before))
        self._stop_burner()
        # Even an idle task gets one time slice after it arrives, sooner or
        # later. So the half in which the burner ran less counts.
        yield min(halves, key=lambda half: half[2])

    def _adjust_head_start(self, was_enough: bool) -> None:
        wanted = self._head_start + _HEAD_START_STEP * (
            -1 if was_enough else 3
        )
        self._head_start = min(
            max(wanted, _LEAST_HEAD_START), _MOST_HEAD_START
        )

    def _start_burner(self, start: float) -> None:
        self._board[_BURN_FROM] = start
        self._board[_BURN_UNTIL] = start + _MOMENT_SECONDS
        os.write(self._burner, _BURN)

    def _stop_burner(self) -> None:
        self._board[_BURN_UNTIL] = 0.0

    def _spin(self, steps: int) -> None:
        for _ in range(steps):
            _stay_on(self._cpu)
            end = time.monotonic() + _STEP_SECONDS
            self._board[_BURN_UNTIL] = end + _MOMENT_SECONDS
            while time.monotonic() < end:
                pass

    def _times(self) -> 'Tuple[float, ...]':
        """Return our run, wait and turns on the CPU, and the burner's run."""
        ours, its = (os.pread(fd, 64, 0).split() for fd in self._schedstats)
        run, wait, turns = map(int, ours)
        return run / 1e9, wait / 1e9, turns, int(its[0]) / 1e9

    def _sample(
        self, before: 'Tuple[float, ...]', start: float = float('inf')
    ) -> 'Sample':
        """Say what happened in the burn that began at ``start``."""
        after = self._times()
        now, burned = time.monotonic(), self._board[_LAST_BURNED]
        run, wait, turns, burner = (
            new - old for new, old in zip(after, before)
        )
        # Interrupts, other tasks and a hypervisor under us add to the wait
        # too. The burner is to blame only if it went on after we woke.
        overrun = max(burned - (now - wait), 0)
        # With a second turn, part of the wait came before the sleep or after.
        met = burned >= start and turns == 1
        return run, wait, burner, float(met), overrun


def main(cpu: int, board_path: str, burner: str = '') -> None:
    with open(board_path, 'r+b') as file:
        board = memoryview(mmap.mmap(file.fileno(), 0)).cast('d')
    high = _High(cpu, board, burner) if burner else None
    for command in iter(lambda: os.read(0, 1), b''):
        if command == PIN:
            # A vCPU has the usual policy, whatever the operator's shell has.
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
            os.sched_setaffinity(0, {cpu})
            print(flush=True)
        elif high:
            samples = list(high.wake() if command == WAKE else high.work())
            print(*(','.join(map(str, each)) for each in samples), flush=True)
        else:
            _burn(cpu, board)


if __name__ == '__main__':
    try:
        main(int(sys.argv[1]), *sys.argv[2:])
    except OSError as error:
        sys.exit(str(error))
