"""What will enforce priority on this host."""

import logging
import os
import pathlib
from typing import List

from nova_priority.host import cgroups
from nova_priority.host import daemons
from nova_priority.host import libvirt_daemon
from nova_priority.host import partitions
from nova_priority.host import protection
from nova_priority.host import systemd

LOG = logging.getLogger(__name__)

SLICE_UNITS = 'slice units'
HOOK = 'libvirt hook'
AGENT = 'agent'
SKYLARK = 'Skylark'
PARTITION = 'low partition already held back'

_UNIT_DIRS = ('etc', 'run', 'usr/local/lib', 'usr/lib', 'lib')
_HOOK_DIR = 'etc/libvirt/hooks'


def has_slice_units(root: pathlib.Path = cgroups.ROOT) -> bool:
    """Tell whether libvirt's low slice has a unit file."""
    return systemd.places_vms(root) and any(
        (root / folder / 'systemd/system/low_prio_machine.slice').is_file()
        for folder in _UNIT_DIRS
    )


def hook_scripts(root: pathlib.Path = cgroups.ROOT) -> List[pathlib.Path]:
    """Return those of libvirt's hook scripts that call our hook."""
    folder = libvirt_daemon.find(root).root() / _HOOK_DIR
    return [
        path
        for path in [folder / 'qemu', *sorted(folder.glob('qemu.d/*'))]
        if path.is_file()
        and path.stat().st_mode & 0o111
        and (
            path.name == 'nova-priority'
            or (
                os.access(str(path), os.R_OK)
                and b'nova-priority' in path.read_bytes()
            )
        )
    ]


def _is_held_back(root: pathlib.Path) -> bool:
    return protection.mechanism(partitions.find(root)) != protection.NONE


def find(root: pathlib.Path = cgroups.ROOT) -> List[str]:
    """List what enforces priority here. It only reads, and never raises."""
    probes = [
        (SLICE_UNITS, has_slice_units),
        (HOOK, hook_scripts),
        (AGENT, daemons.agent_is_running),
        (SKYLARK, daemons.skylark_is_running),
        (PARTITION, _is_held_back),
    ]
    found = []
    for name, probe in probes:
        try:
            if probe(root):
                found.append(name)
        except Exception as error:
            # nova-compute runs unprivileged, perhaps in a container.
            LOG.debug('Cannot look for the %s: %s', name, error)
    return found
