"""Finish the static protection of a low VM, now that it has a process."""

import pathlib

from nova_priority import domain
from nova_priority import priority
from nova_priority.host import cgroups
from nova_priority.host import oom
from nova_priority.host import writer

# We run where libvirtd does, so its own path holds, also in a container.
_STATE_DIR = 'run/libvirt/qemu'


def started(name: str, xml: bytes, root: pathlib.Path = cgroups.ROOT) -> None:
    """Put a low VM first in line for the OOM killer."""
    if domain.get_priority(domain.parse(xml)) == priority.LOW:
        pid = int((root / _STATE_DIR / f'{name}.pid').read_text())
        oom.put_first(pid, root, writer.Writer(strict=True))
