"""Find a running service of Nova, and run Python as that service would.

Any user can give a process any name. So a process counts only if it is in the
service's own system unit, or in a container that root's engine started.
"""

import contextlib
import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import tempfile
import time
from typing import Dict, List, NamedTuple, Optional, Tuple

from nova_priority.host import writer

# Importing Nova takes seconds, or minutes on a host that is overloaded.
_TIMEOUT_SECONDS = 600
_MAX_OUTPUT_BYTES = 1 << 20

# DevStack's units have short names.
_DEVSTACK = {
    'nova-api': 'n-api',
    'nova-compute': 'n-cpu',
    'nova-scheduler': 'n-sch',
}
_CONTAINER = re.compile(
    r'(?:(?:docker|libpod|crio|cri-containerd)-'
    r'|(?:docker/|libpod_parent/libpod-|kubepods/(?:[\w-]+/)+))'
    r'([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?(?:/|$)'
)
# Python's options, less those that would make it run something else.
_FLAG = re.compile(r'-[bBdEIOPqRsSuv]+|-[WX].+')

# The service's environment must reach neither a program that is still root,
# nor the list of processes. So it comes on standard input.
_WITH_ENVIRONMENT = (
    'import json, os, sys\n'
    'os.execvpe(sys.argv[1], sys.argv[1:], json.load(sys.stdin))'
)


class Process(NamedTuple):
    pid: int
    #: Such as 'nova-compute.service' or 'container 0123456789ab'. None if
    #: nothing vouches for it.
    owner: Optional[str]
    #: The interpreter and its flags.
    python: Tuple[str, ...]
    #: The service's script and its arguments.
    argv: Tuple[str, ...]
    uid: int
    gid: int
    #: When it began, in Unix seconds.
    started: float
    folder: pathlib.Path

    def environment(self) -> Dict[str, str]:
        entries = _words(self.folder / 'environ')
        pairs = (entry.partition('=') for entry in entries)
        return {name: value for name, _, value in pairs if name}


def find(name: str, root: pathlib.Path) -> List[Process]:
    """Return the oldest process of this name in each unit or container.

    One process that nothing vouches for may be among them.
    """
    found = []
    for folder in (root / 'proc').glob('[0-9]*'):
        # It may end meanwhile, or be hidden from a user who is not root.
        with contextlib.suppress(OSError):
            process = _read(folder, name)
            if process:
                found.append(process)
    found.sort(key=lambda each: (each.started, each.pid), reverse=True)
    return list({each.owner: each for each in found}.values())


def _words(path: pathlib.Path) -> List[str]:
    return os.fsdecode(path.read_bytes()).split('\0')[:-1]


def _read(folder: pathlib.Path, name: str) -> Optional[Process]:
    python, argv = split_command(_words(folder / 'cmdline'))
    if not argv or os.path.basename(argv[0]) != name:
        return None
    # A process chooses its own name, so that may be any bytes.
    status, stat, cgroups = (
        os.fsdecode((folder / file).read_bytes())
        for file in ('status', 'stat', 'cgroup')
    )
    ids = dict(re.findall(r'(?m)^([UG]id):\t\d+\t(\d+)', status))
    ticks = int(stat.rpartition(')')[2].split()[19])
    # time.CLOCK_BOOTTIME is new in Python 3.7.
    uptime = float((folder.parent / 'uptime').read_text().split()[0])
    return Process(
        int(folder.name),
        owner(cgroups, name),
        python,
        argv,
        int(ids['Uid']),
        int(ids['Gid']),
        time.time() - uptime + ticks / os.sysconf('SC_CLK_TCK'),
        folder,
    )


def split_command(
    words: List[str],
) -> Tuple[Tuple[str, ...], Tuple[str, ...]]:
    """Return Python with its flags, and the script with its arguments."""
    if not words or 'python' not in os.path.basename(words[0]):
        return (), ()
    end = 1
    while end < len(words):
        if words[end] in ('-W', '-X'):
            end += 2
        elif _FLAG.fullmatch(words[end]):
            end += 1
        else:
            break
    return tuple(words[:end]), tuple(words[end:])


def owner(cgroups: str, name: str) -> Optional[str]:
    """Return the unit or container that vouches for a service's process.

    :param cgroups: the text of ``/proc/PID/cgroup``.
    """
    paths = dict(re.findall(r'(?m)^\d+:([^:\n]*):/(.*)', cgroups))
    path = paths.get('name=systemd', paths.get('', ''))
    if path.startswith('user.slice/'):
        return None
    # Only root can make slices. Whatever lies below a unit is the unit's own.
    below = re.sub(r'^(?:[^/]+\.slice/)*', '', path)
    container = _CONTAINER.match(below)
    if container:
        return f'container {container[1]}'
    unit = below.partition('/')[0]
    spelt = name.replace('-', '[-_]')
    if re.fullmatch(
        rf'(?:[\w.-]+[-.])?{spelt}(?:-container)?\.service'
        rf'|devstack@{_DEVSTACK[name]}\.service',
        unit,
    ):
        return unit
    return None


def run_python(process: Process, source: str, *arguments: str) -> str:
    """Run Python code as the process's user, and return what it prints.

    It gets the process's interpreter, flags, environment, folder and
    namespaces, and no way to gain privileges.

    :raises HostError: if it fails, or if it would run as root.
    """
    if not (process.owner and process.uid and process.gid):
        raise writer.HostError('It would run as root, or for a stranger.')
    environment = process.environment()
    command = [
        *(_program('setpriv'), '--no-new-privs'),
        *(_program('nsenter'), f'--target={process.pid}'),
        *('--mount', '--pid', '--net', '--ipc', '--uts', '--root', '--wd'),
        *(f'--setuid={process.uid}', f'--setgid={process.gid}', '--'),
        *(process.python[0], '-I', '-S', '-c', _WITH_ENVIRONMENT),
        *(*process.python, '-B', '-c', source, *arguments),
    ]
    # With files in place of pipes, a child that stays behind cannot hold us.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            env={
                'PATH': environment.get('PATH', os.defpath),
                'LC_ALL': 'C.UTF-8',
            },
            # It must not reach root's terminal.
            start_new_session=True,
        )
        try:
            child.communicate(
                json.dumps(environment).encode(), _TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise writer.HostError(
                f'It gave no answer in {_TIMEOUT_SECONDS} s.'
            ) from None
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        file = err if child.returncode else out
        file.seek(0)
        text = file.read(_MAX_OUTPUT_BYTES).decode(errors='replace').strip()
    if child.returncode:
        raise writer.HostError(
            text.rpartition('\n')[2] or f'It ended with {child.returncode}.'
        )
    return text


def _program(name: str) -> str:
    """Look on our own path, for the service's is not root's to trust."""
    path = shutil.which(name)
    if not path:
        raise writer.HostError(f'{name} is missing. Install util-linux.')
    return path
