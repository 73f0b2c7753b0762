"""Build the VM's Debian system once, and keep it."""

import fcntl
import hashlib
import os
import pathlib
import shutil
import subprocess
from typing import NamedTuple, Union

SUITE = 'bookworm'
#: Debian 12 has its newer kernel here.
SECURITY = f'deb http://deb.debian.org/debian-security {SUITE}-security main'
KERNELS = ('6.1', '6.12')
PACKAGES = """
    apparmor dbus dmidecode iperf3 iproute2 kmod libvirt-clients
    libvirt-daemon-system linux-image-6.12-cloud-amd64 linux-image-cloud-amd64
    nova-compute nova-compute-qemu openssh-server openvswitch-switch procps
    python3-cliff python3-fixtures python3-libvirt python3-lxml
    python3-oslo.config python3-oslo.log python3-pip python3-prometheus-client
    python3-setuptools python3-testtools python3-venv python3-wheel
    qemu-system-x86 systemd-container systemd-sysv udev
""".split()
# They only slow an emulated boot down.
MASKED = """
    apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer
    e2scrub_all.timer e2scrub_reap.service fstrim.timer getty.target
    libvirt-guests.service systemd-logind.service
""".split()
# A test that needs one of these starts it.
DISABLED = ('nova-compute', 'openvswitch-switch')

# QEMU's user network always has this address.
_NETWORK = """\
[Unit]
After=systemd-modules-load.service
Before=ssh.service network.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=ip address add 10.0.2.15/24 dev eth0
ExecStart=ip link set eth0 up

[Install]
WantedBy=multi-user.target
"""

Argument = Union[str, os.PathLike[str]]


class Image(NamedTuple):
    """A built system. Several VMs may share it, so nothing may change it."""

    folder: pathlib.Path

    @property
    def tree(self) -> pathlib.Path:
        return self.folder / 'tree'

    @property
    def disk(self) -> pathlib.Path:
        return self.folder / 'disk.img'

    @property
    def key(self) -> pathlib.Path:
        """What root logs in with."""
        return self.folder / 'key'

    def boot_file(self, kind: str, kernel: str) -> pathlib.Path:
        """Return the 'vmlinuz' or 'initrd.img' of one of KERNELS."""
        return max(self.tree.glob(f'boot/{kind}-{kernel}.*'))


def default_cache() -> pathlib.Path:
    caches = os.environ.get('XDG_CACHE_HOME') or pathlib.Path.home() / '.cache'
    return pathlib.Path(caches, 'nova-priority/nested')


def run(*command: Argument) -> None:
    """Run a step of the build, and show its output only if it fails."""
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors='replace',
    )
    if done.returncode:
        raise SystemExit(f'{done.stdout}\n{command} failed.')


def run_inside(tree: pathlib.Path, *command: Argument) -> None:
    """Run one of the system's programs, out of sight of our processes."""
    run(
        *('unshare', '--fork', '--pid', '--mount-proc', f'--root={tree}'),
        *('env', '-i', 'PATH=/usr/sbin:/usr/bin', 'LC_ALL=C.UTF-8'),
        'DEBIAN_FRONTEND=noninteractive',
        *command,
    )


def ensure(cache: pathlib.Path) -> Image:
    """Return the system, building it if the cache has none."""
    recipe = ' '.join([SUITE, *PACKAGES, *MASKED, *DISABLED, _NETWORK])
    folder = (
        cache / f'system-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}'
    )
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / 'lock').open('w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for stale in cache.glob('system-*'):
                shutil.rmtree(stale)
            partial = Image(cache / 'system-partial')
            partial.folder.mkdir(mode=0o700)
            _install(partial.tree)
            _configure(partial)
            run(
                *('mke2fs', '-qF', '-t', 'ext4', '-d', partial.tree),
                *(partial.disk, '8G'),
            )
            partial.folder.rename(folder)
    return Image(folder)


def _install(tree: pathlib.Path) -> None:
    print(f'Fetching Debian {SUITE}, once. This takes minutes.', flush=True)
    # Its mounts must not outlive it, even if it is interrupted.
    run('unshare', '--mount', 'debootstrap', '--variant=minbase', SUITE, tree)
    print("Installing the VM's packages.", flush=True)
    (tree / 'etc/apt/sources.list.d/security.list').write_text(f'{SECURITY}\n')
    no_daemons = tree / 'usr/sbin/policy-rc.d'
    no_daemons.write_text('#!/bin/sh\nexit 101\n')
    no_daemons.chmod(0o755)
    run_inside(tree, 'apt-get', 'update')
    run_inside(
        tree,
        *('apt-get', 'install', '--yes', '--no-install-recommends'),
        *('--option', 'Dpkg::Options::=--force-unsafe-io'),
        *PACKAGES,
    )
    run_inside(tree, 'apt-get', 'clean')
    no_daemons.unlink()


def _configure(image: Image) -> None:
    tree = image.tree
    run_inside(tree, 'systemctl', 'mask', *MASKED)
    run_inside(tree, 'systemctl', 'disable', *DISABLED)
    # libvirtd would probe this emulator too.
    (tree / 'usr/bin/qemu-system-i386').unlink()
    (tree / 'etc/hostname').write_text('nested\n')
    (tree / 'etc/hosts').write_text('127.0.0.1 localhost nested\n')
    (tree / 'etc/modules-load.d/nested.conf').write_text('virtio_net\n')
    (tree / 'etc/systemd/system/nested-network.service').write_text(_NETWORK)
    run_inside(tree, 'systemctl', 'enable', 'nested-network.service')
    run('ssh-keygen', '-q', '-t', 'ed25519', '-N', '', '-f', image.key)
    (tree / 'root/.ssh').mkdir(mode=0o700, exist_ok=True)
    shutil.copy(f'{image.key}.pub', tree / 'root/.ssh/authorized_keys')
