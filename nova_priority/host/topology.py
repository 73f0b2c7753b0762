"""The host's CPUs, as sysfs shows them."""

import pathlib
from typing import Dict, List

from nova_priority import cpus

SYSFS = pathlib.Path('/sys/devices/system')


def _read(path: pathlib.Path) -> cpus.CPUSet:
    # For an empty list, some kernels print '(null)' or a NUL.
    text = path.read_text().strip('\0\n')
    try:
        return cpus.parse('' if text == '(null)' else text)
    except cpus.InvalidCPUSet as error:
        raise cpus.InvalidCPUSet(f'Cannot read {path}: {error}') from None


def online_cpus(sysfs: pathlib.Path = SYSFS) -> cpus.CPUSet:
    return _read(sysfs / 'cpu/online')


def isolated_cpus(sysfs: pathlib.Path = SYSFS) -> cpus.CPUSet:
    """Return the CPUs that ``isolcpus`` took out of load balancing."""
    path = sysfs / 'cpu/isolated'
    return _read(path) if path.exists() else frozenset()


def numa_nodes(sysfs: pathlib.Path = SYSFS) -> Dict[int, cpus.CPUSet]:
    """Return each node's CPUs. A kernel without NUMA has one node."""
    nodes = {
        int(path.parent.name[len('node') :]): _read(path)
        for path in sysfs.glob('node/node[0-9]*/cpulist')
    }
    return nodes or {0: online_cpus(sysfs)}


def last_level_caches(sysfs: pathlib.Path = SYSFS) -> List[cpus.CPUSet]:
    """Return the CPUs of each L3 cache or, if none is shown, of each node."""
    paths = sysfs.glob('cpu/cpu[0-9]*/cache/index3/shared_cpu_list')
    return list({_read(path) for path in paths} or numa_nodes(sysfs).values())


def cores(sysfs: pathlib.Path = SYSFS) -> List[cpus.CPUSet]:
    """Return the online CPUs, grouped into SMT siblings, in order."""
    online = online_cpus(sysfs)
    siblings = {(_siblings(sysfs, cpu) & online) | {cpu} for cpu in online}
    return sorted(siblings, key=min)


def _siblings(sysfs: pathlib.Path, cpu: int) -> cpus.CPUSet:
    """Some machines show no topology, and a CPU loses it when offline."""
    try:
        return _read(sysfs / f'cpu/cpu{cpu}/topology/thread_siblings_list')
    except FileNotFoundError:
        return frozenset()
