"""What one forecast costs a host with many pinned VMs and a full history."""

import json
import pathlib
import random
import resource
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from nova_priority.agent.forecast import launcher
from nova_priority.agent.forecast import pinned
from nova_priority.agent.forecast import worker
from nova_priority.forecast import rule
from tools.bench import report

VMS = 200

_MOST_SECONDS = 2
_LAST_STEP = 6_000_000
# The peak that a parent learns of would include what the child inherited.
_WITH_PEAK = """\
import pathlib, sys
from nova_priority.agent.forecast import worker
worker.main(pathlib.Path(sys.argv[1]))
print(pathlib.Path('/proc/self/status').read_text())
"""


class Sample(NamedTuple):
    seconds: float
    cpu_seconds: float


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _once(root: pathlib.Path, request: worker.Request) -> Sample:
    began, used = time.monotonic(), _children_cpu_seconds()
    if launcher.start(root, request).result().new_vms:
        raise RuntimeError('The forecast did not find the history')
    return Sample(time.monotonic() - began, _children_cpu_seconds() - used)


def _peak_megabytes(root: pathlib.Path, request: worker.Request) -> float:
    status = subprocess.check_output(
        [sys.executable, '-c', _WITH_PEAK, root],
        input=json.dumps(request),
        text=True,
    )
    return int(status.partition('VmHWM:')[2].split()[0]) * 1024 / 1e6


def measure(rounds: int, seed: int) -> report.Table:
    """Time the agent's process, from its start to its answer."""
    dice = random.Random(seed)
    vms = {f'{dice.getrandbits(128):036x}/1': 1 for _ in range(VMS)}

    def use() -> dict[str, float]:
        return {name: round(dice.random(), pinned.DECIMALS) for name in vms}

    with tempfile.TemporaryDirectory() as folder:
        root = pathlib.Path(folder)
        store = worker.history(root)
        past = range(_LAST_STEP - rule.WINDOW - rule.DAY, _LAST_STEP)
        store.add({step: use() for step in past})
        samples = [
            _once(root, worker.Request(VMS, vms, step, [(step, use())], []))
            for step in range(_LAST_STEP, _LAST_STEP + rounds)
        ]
        peak = _peak_megabytes(
            root, worker.Request(VMS, vms, _LAST_STEP, [], [])
        )
        megabytes = store.path.stat().st_size / 1e6
    seconds, cpu_seconds = map(report.spread, zip(*samples))
    target = report.Target('Time', seconds, _MOST_SECONDS, 's')
    table = report.verdicts(f'One forecast for {VMS} pinned VMs', [target])
    others = [
        ('CPU time, s', 'none', f'{cpu_seconds:.2f}', ''),
        ('Peak memory, MB', 'none', f'{peak:.1f}', ''),
        ('History on disk, MB', 'none', f'{megabytes:.1f}', ''),
    ]
    return table._replace(rows=[*table.rows, *others])
