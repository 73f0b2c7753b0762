"""Boot a throw-away VM, and run commands in it through ssh."""

import contextlib
import os
import pathlib
import shlex
import socket
import subprocess
import tempfile
import time
from typing import Any, Iterator, List, NamedTuple

from tools.nested import image as nested_image

_V1 = 'systemd.unified_cgroup_hierarchy=0'
#: The kernel's arguments for each cgroup layout.
CGROUPS = {
    'v2': '',
    'hybrid': _V1,
    'v1': f'{_V1} systemd.legacy_systemd_cgroup_controller=1',
}
_KERNEL_ARGUMENTS = (
    'root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off '
    'net.ifnames=0 '
    # These only cost an emulator time.
    'cryptomgr.notests init_on_alloc=0 norandmaps nokaslr '
    # An emulated CPU may stand still for long.
    'nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable '
    'systemd.default_timeout_start_sec=600'
)
# QEMU emulates only AMD's virtualization. Linux 6.1 sees the SMT siblings of
# an AMD CPU only with topoext, which QEMU has to be forced to show.
_CPU = (
    'Nehalem,vendor=AuthenticAMD,family=23,svm=on,npt=on,topoext=on,'
    'x-force-features=on'
)
_BOOT_SECONDS = 1200
# libvirtd would take minutes to probe those of other architectures.
_DROP_EMULATORS = (
    "find /usr/bin -name 'qemu-system-*' ! -name '*-x86_64' -delete"
)

#: The VM's name in its ssh configuration.
NAME = 'nested'
_SSH_CONFIG = """\
Host {name}
    HostName 127.0.0.1
    Port {port}
    User root
    IdentityFile "{key}"
    IdentitiesOnly yes
    BatchMode yes
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR
    ConnectTimeout 30
    ControlMaster auto
    ControlPath "{folder}/ssh"
    ControlPersist yes
"""


class Host(NamedTuple):
    """What the VM is to be."""

    kernel: str = '6.1'
    cgroups: str = 'v2'
    cpus: int = 14
    #: False lets it reach our loopback, as 10.0.2.2, and whatever we can
    #: reach. That is for callers in a network namespace of their own.
    isolated: bool = True

    def __str__(self) -> str:
        return f'Linux {self.kernel}, cgroup {self.cgroups}'


class Machine:
    """A VM that is running, known by its folder."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self.ssh_config = folder / 'ssh_config'
        self.console = folder / 'console.log'
        self.qemu_log = folder / 'qemu.log'

    def ssh(self, script: str) -> List[str]:
        """Return the command that runs a shell script in the VM, as root."""
        return ['ssh', '-F', str(self.ssh_config), NAME, script]

    def run(
        self, script: str, **options: Any
    ) -> 'subprocess.CompletedProcess[str]':
        """Run a shell script, and keep its output."""
        if 'input' not in options:
            options.setdefault('stdin', subprocess.DEVNULL)
        return subprocess.run(
            self.ssh(script), capture_output=True, text=True, **options
        )

    def describe(self) -> Host:
        """Return the kernel and the cgroup layout that it really has."""
        release, *mounts = self.run(
            'uname -r; grep cgroup /proc/mounts', check=True
        ).stdout.splitlines()
        kinds = {line.split()[2] for line in mounts}
        if 'cgroup' not in kinds:
            layout = 'v2'
        else:
            layout = 'hybrid' if 'cgroup2' in kinds else 'v1'
        return Host('.'.join(release.split('.')[:2]), layout)

    def send(self, source: pathlib.Path, target: str) -> None:
        """Replace a folder of the VM with a copy of one of ours."""
        archive = subprocess.check_output(['tar', '-cC', source, '.'])
        where = shlex.quote(target)
        subprocess.run(
            self.ssh(
                f'rm -rf {where}; mkdir -p {where}; '
                f'tar --warning=no-timestamp -xC {where}'
            ),
            input=archive,
            check=True,
        )


@contextlib.contextmanager
def boot(image: nested_image.Image, host: Host) -> Iterator[Machine]:
    """Yield the VM once it has started. All that it wrote goes with it."""
    with tempfile.TemporaryDirectory(prefix='nested-') as folder:
        machine = Machine(pathlib.Path(folder))
        port = _free_port()
        machine.ssh_config.write_text(
            _SSH_CONFIG.format(
                name=NAME, port=port, key=image.key, folder=folder
            )
        )
        with machine.qemu_log.open('w') as log:
            qemu = subprocess.Popen(
                _command(image, host, port),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        try:
            _wait_until_up(machine, qemu)
            found = machine.describe()
            if (found.kernel, found.cgroups) != (host.kernel, host.cgroups):
                raise SystemExit(f'The VM booted with {found}.')
            machine.run(_DROP_EMULATORS, check=True)
            yield machine
        finally:
            qemu.kill()
            qemu.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]


def _command(image: nested_image.Image, host: Host, port: int) -> List[str]:
    # With far too few cores, emulated CPUs spin while they wait for each
    # other. On one thread they take turns.
    threads = 'single' if host.cpus > 2 * (os.cpu_count() or 1) else 'multi'
    disk = os.fspath(image.disk).replace(',', ',,')
    restrict = 'on' if host.isolated else 'off'
    return [
        *('qemu-system-x86_64', '-nodefaults', '-no-reboot'),
        *('-display', 'none', '-accel', f'tcg,thread={threads}', '-m', '3G'),
        *('-cpu', _CPU, '-smp', f'{host.cpus},sockets=1,threads=2'),
        *('-kernel', str(image.boot_file('vmlinuz', host.kernel))),
        *('-initrd', str(image.boot_file('initrd.img', host.kernel))),
        *('-append', f'{_KERNEL_ARGUMENTS} {CGROUPS[host.cgroups]}'),
        *('-drive', f'file={disk},format=raw,if=virtio,snapshot=on'),
        *('-device', 'virtio-rng-pci', '-serial', 'file:console.log'),
        '-nic',
        f'user,model=virtio-net-pci,ipv6=off,restrict={restrict},'
        f'hostfwd=tcp:127.0.0.1:{port}-:22',
    ]


def _wait_until_up(machine: Machine, qemu: 'subprocess.Popen[bytes]') -> None:
    deadline = time.monotonic() + _BOOT_SECONDS
    while machine.run('true').returncode:
        if qemu.poll() is not None or time.monotonic() > deadline:
            logs = filter(os.path.exists, (machine.console, machine.qemu_log))
            said = ''.join(log.read_text(errors='replace') for log in logs)
            raise SystemExit(f'{said}\nThe VM did not start.')
        time.sleep(2)
    machine.run('systemctl is-system-running --wait', timeout=_BOOT_SECONDS)
