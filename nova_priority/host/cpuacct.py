"""How long cgroups have run on certain CPUs, which only cgroup v1 counts."""

import errno
from typing import Dict, Iterable, NamedTuple, Optional

from nova_priority import cpus
from nova_priority import priority
from nova_priority.host import domains
from nova_priority.host import partitions as host_partitions
from nova_priority.host import procfs


class Counts(NamedTuple):
    """Total seconds that low VMs have run on some CPUs."""

    cpus: cpus.CPUSet
    #: Of the low partition. It includes the VMs that have ended.
    total: float
    #: By process id.
    vms: Dict[int, float]


def read_low(
    partitions: host_partitions.Partitions,
    low_vms: Iterable[domains.Domain],
    counted: cpus.CPUSet,
) -> Optional[Counts]:
    """Return the counts, or None unless the kernel has them for each VM."""
    hierarchy = partitions.mounts.controllers.get('cpuacct')
    if hierarchy is None:
        return None
    top = str(hierarchy.path)
    by_pid = {}
    for vm in low_vms:
        seconds = _read(f'{top}/{vm.cgroup}', counted) if vm.cgroup else None
        if seconds is not None:
            by_pid[vm.pid] = seconds
        elif not vm.job and procfs.cpu_seconds(vm.pid) is not None:
            # It is neither starting nor gone, so libvirt leaves cpuacct out.
            return None
    total = _read(f'{top}/{partitions.name(priority.LOW)}', counted)
    return Counts(counted, total or 0.0, by_pid)


def _read(cgroup: str, counted: cpus.CPUSet) -> Optional[float]:
    try:
        with open(f'{cgroup}/cpuacct.usage_percpu', 'rb', buffering=0) as file:
            by_cpu = file.read().split()
    except OSError as error:
        # The second is for a cgroup that goes while its file is open.
        if error.errno in (errno.ENOENT, errno.ENODEV):
            return None
        raise
    return sum(int(by_cpu[cpu]) for cpu in counted if cpu < len(by_cpu)) / 1e9
