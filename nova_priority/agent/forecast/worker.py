"""The short-lived process that stores the samples and makes the forecast.

A thread would share the interpreter's lock with the agent's loop, and would
leave the memory of two weeks of history with the agent.
"""

import contextlib
import json
import logging
import os
import pathlib
import sys
from typing import Dict, List, NamedTuple, Sequence, Tuple

from nova_priority.forecast import rule
from nova_priority.host import series

_DAYS_KEPT = 15
_MAX_VMS = 1000
_NICE = 10
_OOM_SCORE = '1000'


class Request(NamedTuple):
    #: How many CPUs there are to lend.
    cpus: int
    #: How many of them each VM holds, by the name of its series.
    vms: Dict[str, int]
    #: The step that has just ended.
    step: int
    #: Steps that are yet to be stored, each with the VMs' use.
    samples: Sequence[Tuple[int, Dict[str, float]]]
    #: The CPUs to keep off.
    dedicated: List[int]


def history(root: pathlib.Path) -> series.Store:
    return series.Store(root, 'vm-use', _DAYS_KEPT, _MAX_VMS)


def serve(root: pathlib.Path, request: Request) -> rule.Forecast:
    """:raises StoreError: if the history cannot be written or read."""
    store = history(root)
    if request.samples:
        store.add(dict(request.samples))
    steps = range(request.step + 1 - rule.WINDOW, request.step + 1)
    try:
        use = store.read(steps, request.vms)
    except series.Damaged as error:
        store.set_aside(error)
        use = {}
    return rule.forecast(
        request.cpus,
        {
            name: rule.VM(cpus, use.get(name, ()))
            for name, cpus in request.vms.items()
        },
    )


def main(root: pathlib.Path) -> None:
    logging.basicConfig(format='%(asctime)s %(levelname)s %(message)s')
    request = Request(*json.load(sys.stdin))
    # The agent comes first, both for its CPU time and when memory is short.
    os.nice(_NICE)
    pathlib.Path('/proc/self/oom_score_adj').write_text(_OOM_SCORE)
    # The kernel refuses an empty set, when we have only dedicated CPUs.
    with contextlib.suppress(OSError):
        allowed = os.sched_getaffinity(0).difference(request.dedicated)
        os.sched_setaffinity(0, allowed)
    try:
        print(json.dumps(serve(root, request)))
    except series.StoreError as error:
        print(error)
        sys.exit(1)


if __name__ == '__main__':
    main(pathlib.Path(sys.argv[1]))
