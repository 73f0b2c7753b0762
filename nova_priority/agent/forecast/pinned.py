"""Which VMs hold dedicated CPUs, and what they use in each step."""

from typing import Dict, Iterable, NamedTuple, Optional

from nova_priority import cpus
from nova_priority import priority
from nova_priority.host import domains
from nova_priority.host import procfs
from nova_priority.host import series

#: Few distinct values take little memory when the history is read.
DECIMALS = 3

# A shorter time says little of its step, and a longer one hides peaks.
_SHORTEST_SECONDS = series.STEP_SECONDS / 2
_LONGEST_SECONDS = series.STEP_SECONDS * 1.5


class VM(NamedTuple):
    pid: int
    #: The dedicated CPUs that its threads are pinned to.
    cpus: cpus.CPUSet
    paused: bool


#: By the name of each VM's series.
VMs = Dict[str, VM]


def find(running: Iterable[domains.Domain], dedicated: cpus.CPUSet) -> VMs:
    found = {}
    for vm in running:
        # Nova gives each pinned vCPU, and an isolated emulator, one CPU.
        pins = (pin for pin in vm.pins.values() if len(pin) == 1)
        held = dedicated & frozenset().union(*pins)
        if held and vm.priority != priority.LOW:
            # With the size in its name, a resized VM begins a new series.
            found[f'{vm.uuid}/{len(held)}'] = VM(vm.pid, held, vm.paused)
    return found


class Sampler:
    """Measures the mean use from one call of ``take`` to the next."""

    def __init__(self) -> None:
        self._since: Optional[float] = None
        self._vms: VMs = {}
        self._seconds: Dict[str, float] = {}

    def follow(self, vms: VMs) -> None:
        """Leave a gap for a VM that has been restarted, paused or stopped."""
        self._seconds = {
            name: seconds
            for name, seconds in self._seconds.items()
            if vms.get(name) == self._vms[name]
        }
        self._vms = vms

    def take(self, now: float) -> Dict[str, float]:
        """Return the CPUs used by each VM that has run all the while."""
        since, before = self._since, self._seconds
        self._since, self._seconds = now, {}
        for name, vm in self._vms.items():
            seconds = None if vm.paused else procfs.cpu_seconds(vm.pid)
            if seconds is not None:
                self._seconds[name] = seconds
        elapsed = 0 if since is None else now - since
        if not _SHORTEST_SECONDS <= elapsed <= _LONGEST_SECONDS:
            return {}
        return {
            name: round((seconds - before[name]) / elapsed, DECIMALS)
            for name, seconds in self._seconds.items()
            if name in before
        }
