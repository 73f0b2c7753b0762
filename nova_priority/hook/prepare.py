"""Get the host ready for a priority VM that is about to start."""

import contextlib
import math
import pathlib

from lxml import etree

from nova_priority import domain
from nova_priority import priority
from nova_priority.host import cgroups
from nova_priority.host import cpu_quota
from nova_priority.host import domains
from nova_priority.host import partitions as host_partitions
from nova_priority.host import protection
from nova_priority.host import starting
from nova_priority.host import undo
from nova_priority.host import writer as host_writer


def prepare(name: str, xml: bytes, root: pathlib.Path = cgroups.ROOT) -> None:
    """Make the partitions, and put their weights in force.

    :raises HostError: if any of it failed, once the rest is done.
    """
    guest = domain.parse(xml)
    if domain.get_priority(guest):
        partitions = host_partitions.find(root)
        writer = host_writer.Writer()
        protection.apply(partitions, writer, starting=True)
        _make_way(name, guest, partitions)
        writer.raise_failure()


def start(name: str, xml: bytes, root: pathlib.Path = cgroups.ROOT) -> None:
    """Raise a cap that the agent wrote before it saw the VM's mark."""
    _make_way(name, domain.parse(xml), host_partitions.find(root))


def _make_way(
    name: str, guest: etree._Element, partitions: host_partitions.Partitions
) -> None:
    if domain.get_priority(guest) != priority.LOW:
        return
    quota = _largest_quota(guest)
    # A full /run must not keep the VM from starting.
    with contextlib.suppress(OSError):
        starting.mark(name, partitions.root, quota)
    if quota and partitions.mounts.require('cpu').version == 1:
        _raise_cap(partitions, quota)


def _largest_quota(guest: etree._Element) -> float:
    """Return the largest of a domain's CPU quotas in CPUs, or 0."""
    return max(
        (quota / period for quota, period in domains.quotas(guest).values()),
        default=0,
    )


def _raise_cap(partitions: host_partitions.Partitions, quota: float) -> None:
    """Raise the agent's cap just enough. An operator's own cap stays."""
    group = partitions.path(priority.LOW, 'cpu')
    control = cpu_quota.of_cgroup(group, 1)
    if not control:
        return
    original = undo.FileStore(
        undo.path(partitions.root, cpu_quota.UNDO_NAME),
        host_writer.Writer(dry_run=True),
        lambda: list(undo.copies_on([str(group)])),
    ).originals.get(control.file)
    if original is None:
        return
    values = (control.room_for(quota), original)
    host_writer.Writer(strict=True).write(
        control.file,
        min(values, key=lambda value: control.cpus(value) or math.inf),
        "cgroup v1 refuses a VM a quota above its partition's",
        holds=lambda value: (
            value == original or (control.cpus(value) or math.inf) >= quota
        ),
    )
