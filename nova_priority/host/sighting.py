"""What nova-compute can see of the host's protection.

It is not root, and may be in a container. This runs inside its periodic task,
so it reads a few kernel files, and asks no other process.
"""

import pathlib

from nova_priority import priority
from nova_priority import stats
from nova_priority.host import cgroups
from nova_priority.host import lease
from nova_priority.host import partitions
from nova_priority.host import protection


def low_partition(root: pathlib.Path = cgroups.ROOT) -> str:
    """Return one of ``protection.MECHANISMS``, or why there is none to give.

    :raises OSError: if a file cannot be read.
    """
    mounts = cgroups.find(root)
    cpu = mounts.controllers.get('cpu')
    if not (cpu and _is_whole(cpu)):
        return stats.UNKNOWN
    # From a container we cannot tell which of them libvirt would choose.
    layouts = [partitions.Partitions(mounts, s, root) for s in (True, False)]
    with_vms = [
        layout
        for layout in layouts
        if any(any(layout.vms(each)) for each in partitions.CLASSES)
    ]
    # A lease begins before the weights change, and ends after they are back.
    relieved = lease.read(root)
    found = [
        protection.mechanism(layout)
        for layout in with_vms or layouts
        if layout.path(priority.LOW, 'cpu').is_dir()
    ]
    if relieved or lease.read(root):
        return stats.RELIEF
    return max(found, key=protection.MECHANISMS.index, default=stats.UNUSED)


def _is_whole(hierarchy: cgroups.Hierarchy) -> bool:
    """Tell the kernel's own root from a branch that a container is shown."""
    if hierarchy.version == 1:
        return (hierarchy.path / 'release_agent').exists()
    return not (hierarchy.path / 'cgroup.type').exists()
