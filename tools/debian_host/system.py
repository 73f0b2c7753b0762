"""The controller's files: the nested VM's system, with more packages."""

import fcntl
import hashlib
import pathlib
import shlex
import shutil
import sys

from tools.cloud import sandbox
from tools.nested import image as nested_image

PACKAGES = """
    glance-api neutron-common nova-api nova-conductor nova-scheduler
    python3-openstackclient python3-osc-placement python3-placement
    rabbitmq-server
""".split()

_INSTALL = f"""
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
apt-get update
apt-get install --yes --no-install-recommends \\
    --option Dpkg::Options::=--force-unsafe-io {' '.join(PACKAGES)}
apt-get clean
"""
_ENVIRONMENT = ('LC_ALL=C.UTF-8', 'DEBIAN_FRONTEND=noninteractive')


def _overlay(folder: pathlib.Path, *layers: pathlib.Path) -> str:
    """Return a command that mounts layers, the top one first, at ``root``."""
    for name in ('root', 'upper', 'work'):
        (folder / name).mkdir()
    options = (
        f'lowerdir={":".join(map(str, layers))},'
        f'upperdir={folder}/upper,workdir={folder}/work'
    )
    return shlex.join(
        ['mount', '-t', 'overlay', '-o', options, 'overlay', f'{folder}/root']
    )


def ensure_layer(image: nested_image.Image) -> pathlib.Path:
    """Return what PACKAGES add to the image, installing them only once."""
    recipe = f'{image.folder.name}{_INSTALL}'.encode()
    cache = image.folder.parent
    folder = cache / f'controller-{hashlib.sha256(recipe).hexdigest()[:12]}'
    with (cache / 'controller.lock').open('w') as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            print("Installing the controller's packages, once.", flush=True)
            for stale in cache.glob('controller-*'):
                shutil.rmtree(stale)
            partial = cache / 'controller-partial'
            partial.mkdir(mode=0o700)
            nested_image.run(
                *('unshare', '--mount', 'sh', '-ec'),
                f'{_overlay(partial, image.tree)}; '
                'mount --rbind /dev "$0/dev"; exec "$@"',
                partial / 'root',
                *('unshare', '--fork', '--pid', '--mount-proc'),
                f'--root={partial}/root',
                *('env', '-i', 'PATH=/usr/sbin:/usr/bin', *_ENVIRONMENT),
                *('sh', '-ec', _INSTALL),
            )
            partial.rename(folder)
    return folder / 'upper'


class System(sandbox.Sandbox):
    """A sandbox whose programs are Debian's, in a throw-away overlay."""

    _chroot: tuple[sandbox.Argument, ...] = ()

    def enter(self, *layers: pathlib.Path) -> None:
        """From now on, run each program in an overlay of these folders."""
        self.run('sh', '-ec', _overlay(self.directory, *layers))
        root = self.directory / 'root'
        for shared, mode in (
            (self.directory, 'rw'),
            (sandbox.REPOSITORY / 'tools', 'ro'),
            ('/dev', 'rw'),
            ('/dev/shm', 'rw'),
            ('/proc', 'rw'),
            ('/etc/hosts', 'ro'),
        ):
            self.run(
                *('mount', '--mkdir', '--bind', '-o', mode),
                *(shared, f'{root}{shared}'),
            )
        self._chroot = (
            *('chroot', root, 'env', 'PATH=/usr/sbin:/usr/bin'),
            *_ENVIRONMENT,
        )
        # tools.cloud seeks Python and the paste files in our environment.
        self.run('mkdir', '-p', sandbox.BIN)
        self.run('ln', '-s', '/usr/bin/python3', sys.executable)
        self.run('ln', '-s', '/etc', f'{sys.prefix}/etc')

    def command(self, *argv: sandbox.Argument) -> list[str]:
        return super().command(*self._chroot, *argv)
