"""The daemon that runs this host's VMs, and so its hooks."""

import os
import pathlib
from typing import NamedTuple, Optional

from nova_priority.host import cgroups

_MODULAR = 'virtqemud'
_MONOLITHIC = 'libvirtd'
# Either shows that a modular daemon will start when it is needed.
_MODULAR_SIGNS = (
    'run/libvirt/virtqemud-sock',
    'etc/systemd/system/sockets.target.wants/virtqemud.socket',
)


class Daemon(NamedTuple):
    name: str
    #: None if it is not running. An idle daemon exits until it is needed.
    pid: Optional[int]
    host: pathlib.Path

    @property
    def proc(self) -> pathlib.Path:
        return self.host / f'proc/{self.pid}'

    def is_service(self) -> bool:
        """Tell whether it runs in the host's systemd unit of its name."""
        lines = (cgroups.read(self.proc / 'cgroup') or '').splitlines()
        unit = f':/system.slice/{self.name}.service'
        return any(line.endswith(unit) for line in lines)

    def started(self) -> Optional[float]:
        """Return when it started, in Unix seconds, if it is running."""
        try:
            return (
                (self.host / f'run/{self.name}.pid').stat().st_mtime
                if self.pid
                else None
            )
        except FileNotFoundError:
            return None

    def apparmor_profile(self) -> Optional[str]:
        """Return the profile that AppArmor enforces on it, if any."""
        try:
            label = (self.proc / 'attr/current').read_text().strip()
        except OSError:
            return None
        name, _, mode = label.rpartition(' ')
        return name if mode == '(enforce)' else None

    def root(self) -> pathlib.Path:
        """Return its file system, which in a container is not the host's.

        :raises PermissionError: if that takes root to find out.
        """
        own = self.proc / 'root'
        if not self.pid or self.is_service() or not own.exists():
            return self.host
        return self.host if own.samefile(self.host) else own


def find(root: pathlib.Path = cgroups.ROOT) -> Daemon:
    for name in (_MODULAR, _MONOLITHIC):
        # Anyone can give a process this name, but only root writes this file.
        try:
            pid = int((root / f'run/{name}.pid').read_text())
            if (root / f'proc/{pid}/comm').read_text().strip() == name:
                return Daemon(name, pid, root)
        except (OSError, ValueError):
            continue
    modular = any(os.path.lexists(root / sign) for sign in _MODULAR_SIGNS)
    return Daemon(_MODULAR if modular else _MONOLITHIC, None, root)


def reload_advice(root: pathlib.Path = cgroups.ROOT) -> str:
    """Say how to have libvirt look for hooks, in a clause after "then".

    A restart would do too, but calls the hook for every running VM, and the
    units of the two daemons conflict.
    """
    daemon = find(root)
    if daemon.pid and daemon.is_service():
        return f"run 'systemctl reload {daemon.name}'"
    if daemon.pid:
        return f"reload {daemon.name} with 'kill -HUP {daemon.pid}'"
    # systemd refuses to reload a unit that is not active.
    if os.path.exists(root / 'run/systemd/system'):
        return f"run 'systemctl start {daemon.name}', or start its container"
    return f'start {daemon.name}'
