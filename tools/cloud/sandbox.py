"""A private imitation of a host, inside this machine.

A sandbox has its own network, mounts, host name, ``/run`` and cgroup tree,
so that several can run at once and none touches the machine's own. It shares
the machine's process ids and the rest of its files.
"""

import contextlib
import ctypes
import os
import pathlib
import shlex
import subprocess
import sys
import tempfile
from typing import Any, Callable, Iterator, Mapping, Optional, Sequence, Union

from tools.cloud import cgroups
from tools.cloud import waiting

Argument = Union[str, pathlib.Path]

PROGRAMS = ('ip', 'mount', 'nsenter', 'unshare')
REPOSITORY = pathlib.Path(__file__).resolve().parents[2]
#: The programs of the Python environment that we run in.
BIN = pathlib.Path(sys.executable).parent

_STATE = pathlib.Path('/var/lib/nova-priority')
_COPY_ON_WRITE = (
    'layers=$(mktemp -d -p /run); cd "$layers"; mkdir upper work; '
    'mount -t overlay overlay "$0" '
    '-o "lowerdir=$0,upperdir=$layers/upper,workdir=$layers/work"'
)


class CommandError(RuntimeError):
    """A program in a sandbox failed."""


class Process(subprocess.Popen[bytes]):
    """A program that runs in the background, with its output in a file."""

    log: pathlib.Path

    def wait_until(self, ready: Callable[[], object], what: str) -> None:
        """Wait for a condition, but fail at once if the program exits."""

        def check() -> object:
            if self.poll() is not None:
                raise CommandError(
                    f'{self.log.stem} exited with status {self.returncode} '
                    f'while we waited for {what}:\n{self.tail()}'
                )
            return ready()

        try:
            waiting.until(check, what)
        except TimeoutError as error:
            raise TimeoutError(f'{error}:\n{self.tail()}') from None

    def tail(self, lines: int = 40) -> str:
        """Return the end of the program's output."""
        text = self.log.read_text(errors='replace')
        return '\n'.join(text.splitlines()[-lines:])

    def stop(self) -> None:
        """Ask the program to end, and wait until it has."""
        self.terminate()
        self.wait(timeout=120)


class Sandbox:
    """A context manager that leaves no process, cgroup or file behind.

    :param network_of: a running sandbox whose network to join. Each then
        reaches the other by its host name.
    :param favoured: whether to start with the highest CPU weight.
    """

    def __init__(
        self,
        hostname: str = 'host1',
        network_of: Optional['Sandbox'] = None,
        favoured: bool = False,
    ) -> None:
        self.hostname = hostname
        self._network_of = network_of
        self._favoured = favoured
        self._processes: list[Process] = []

    def __enter__(self) -> 'Sandbox':
        #: For the sandbox's files. It has the same path inside and outside.
        self.directory = pathlib.Path(
            tempfile.mkdtemp(prefix='nova-priority-')
        )
        self._janitor = subprocess.Popen(
            [sys.executable, '-m', 'tools.cloud.janitor', self.directory],
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self.cgroups = cgroups.Branch(self.directory.name)
            self.cgroups.create()
            self.cgroups.favour(self._favoured)
            self._create_namespaces()
            self.cgroups.delegate()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill all that runs in the sandbox, and remove it."""
        if self._janitor.returncode is None:
            self._janitor.communicate()
        for process in self._processes:
            process.wait()
        if self._janitor.returncode:
            raise CommandError(f'Could not remove {self.directory}')

    def path(self, inside: Argument) -> pathlib.Path:
        """Return where we find a file that has this path in the sandbox."""
        return pathlib.Path(f'/proc/{self._holder.pid}/root{inside}')

    def command(self, *argv: Argument) -> list[str]:
        """Return the command line that runs a program in the sandbox."""
        script = [
            *self._join_cgroups(cgroups.SERVICES),
            f'exec nsenter --target {self._holder.pid} --net --mount --uts '
            '--cgroup env --chdir="$PWD" "$@"',
        ]
        return ['sh', '-ec', '; '.join(script), 'sh', *map(str, argv)]

    def run(
        self,
        *argv: Argument,
        env: Optional[Mapping[str, str]] = None,
        check: bool = True,
        timeout: float = 300,
        input: str = '',
    ) -> 'subprocess.CompletedProcess[str]':
        """Run a program to its end, and capture its output.

        :param env: variables to add to the environment.
        :raises CommandError: if it fails, unless ``check`` is false.
        """
        result = subprocess.run(
            self.command(*argv),
            env=_environment(env),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if check and result.returncode:
            raise CommandError(
                f'{shlex.join(map(str, argv))} exited with status '
                f'{result.returncode}:\n{result.stdout}{result.stderr}'
            )
        return result

    def spawn(
        self,
        name: str,
        *argv: Argument,
        env: Optional[Mapping[str, str]] = None,
    ) -> Process:
        """Start a program, with its output appended to ``NAME.log``."""
        return self._start(name, self.command(*argv), env)

    def bind(self, source: pathlib.Path, target: Argument) -> None:
        """Let a file or folder hide another, in the sandbox alone."""
        self.run('mount', '--bind', source, target)

    def copy_on_write(self, folder: Argument) -> None:
        """Keep the sandbox's changes to a folder from reaching the machine."""
        self.run('sh', '-ec', _COPY_ON_WRITE, folder)
        if pathlib.Path(folder) == pathlib.Path('/etc'):
            self.bind(self._hosts, '/etc/hosts')

    @contextlib.contextmanager
    def network(self) -> Iterator[None]:
        """Open this thread's new sockets in the sandbox's network."""
        with open('/proc/thread-self/ns/net') as ours:
            with open(self._network_namespace) as theirs:
                try:
                    _set_namespace(theirs)
                    yield
                finally:
                    _set_namespace(ours)

    @contextlib.contextmanager
    def favoured(self) -> Iterator[None]:
        """Outweigh the rest of the machine, for a measurement."""
        self.cgroups.favour(True)
        try:
            yield
        finally:
            self.cgroups.favour(self._favoured)

    @contextlib.contextmanager
    def services_on(self, cpu: int) -> Iterator[None]:
        """Keep the sandbox's programs, but not its guests, on one CPU."""
        root = self.cgroups.root('cpuset')
        cpuset = root / cgroups.SERVICES / 'cpuset.cpus'
        # On v2 the file starts out empty, but cannot be emptied again.
        before = ','.join(map(str, os.sched_getaffinity(self._holder.pid)))
        cpuset.write_text(str(cpu))
        try:
            yield
        finally:
            cpuset.write_text(before)

    @property
    def _network_namespace(self) -> str:
        return f'/proc/{self._holder.pid}/ns/net'

    def _start(
        self,
        name: str,
        argv: Sequence[str],
        env: Optional[Mapping[str, str]] = None,
    ) -> Process:
        log = self.directory / f'{name}.log'
        with log.open('ab') as output:
            process = Process(
                argv,
                env=_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self._processes.append(process)
        return process

    def _join_cgroups(self, leaf: str) -> list[str]:
        return [
            'echo $$ >' + shlex.quote(str(root / leaf / 'cgroup.procs'))
            for root in self.cgroups.roots
        ]

    def _create_namespaces(self) -> None:
        """Start the process that holds the namespaces open."""
        network = ['unshare', '--net']
        if self._network_of:
            network = [
                'nsenter',
                f'--net={self._network_of._network_namespace}',
            ]
        ready = self.directory / 'ready'
        inside = [
            'ip link set lo up',
            f'echo {shlex.quote(self.hostname)} >/proc/sys/kernel/hostname',
            shlex.join(['mount', '--bind', self._add_host(), '/etc/hosts']),
            'mount -t tmpfs -o mode=755 tmpfs /run',
            *_mount_state(),
            *self._mount_cgroups(),
            shlex.join(['touch', str(ready)]),
            'exec sleep infinity',
        ]
        # The cgroups that a process is in become its new namespace's roots.
        outside = [*self._join_cgroups(''), 'exec "$@"']
        self._holder = self._start(
            'sandbox',
            ['sh', '-ec', '; '.join(outside), 'sh', *network]
            + ['unshare', '--mount', '--uts', '--cgroup']
            + ['--propagation=private', 'sh', '-ec', '; '.join(inside)],
        )
        self._holder.wait_until(ready.exists, 'the namespaces')

    def _add_host(self) -> str:
        """Take a loopback address, and return the network's hosts file."""
        if self._network_of:
            self._hosts: pathlib.Path = self._network_of._hosts
        else:
            self._hosts = self.directory / 'hosts'
            self._hosts.write_text('127.0.0.1 localhost\n')
        known = self._hosts.read_text()
        #: The address that the host name resolves to.
        self.address = f'127.0.0.{len(known.splitlines()) + 1}'
        self._hosts.write_text(f'{known}{self.address} {self.hostname}\n')
        return str(self._hosts)

    def _mount_cgroups(self) -> Iterator[str]:
        yield f'umount --recursive {cgroups.MOUNT_POINT}'
        if self.cgroups.hierarchies[0].path != cgroups.MOUNT_POINT:
            yield f'mount -t tmpfs -o mode=755 tmpfs {cgroups.MOUNT_POINT}'
        for path, filesystem, controllers in self.cgroups.hierarchies:
            options = controllers if filesystem == 'cgroup' else ['rw']
            yield f'mkdir -p {path}'
            yield f'mount -t {filesystem} -o {",".join(options)} none {path}'
            yield f'echo $$ >{path}/{cgroups.SERVICES}/cgroup.procs'
            if filesystem == 'cgroup' and len(controllers) > 1:
                for controller in controllers:
                    yield f'ln -s {path} {cgroups.MOUNT_POINT}/{controller}'


def _mount_state() -> Iterator[str]:
    """Keep an agent's history apart from that of the machine's own agent."""
    if not _STATE.is_dir():
        # Not even the mount point may be left on the machine.
        yield shlex.join(['sh', '-ec', _COPY_ON_WRITE, str(_STATE.parent)])
        yield f'mkdir {_STATE}'
    yield f'mount -t tmpfs -o mode=755 tmpfs {_STATE}'


def search_path() -> str:
    """Return the ``PATH`` of a sandbox's programs."""
    return f'{BIN}:{os.environ["PATH"]}:/usr/sbin:/sbin'


def _environment(extra: Optional[Mapping[str, str]]) -> dict[str, str]:
    # The user's own cloud and proxies have no place in a sandbox.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(('OS_', 'LIBVIRT_'))
        and not name.lower().endswith('_proxy')
    }
    return {**inherited, 'PATH': search_path(), **(extra or {})}


def _set_namespace(file: Any) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno), file.name)
