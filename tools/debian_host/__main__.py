"""Run tests/hosts against a fresh Debian host with Debian's own Nova."""

import argparse
import contextlib
import os
import pathlib
import shutil
import signal
import subprocess
import sys

from tools.cloud import sandbox
from tools.debian_host import rig
from tools.nested import __main__ as nested
from tools.nested import image

# The first is the one that must meet a host that nothing has touched.
MODULES = ('test_readme', 'test_check', 'test_packages', 'test_role')


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='python -m tools.debian_host', description=__doc__
    )
    parser.add_argument(
        'patterns',
        nargs='*',
        metavar='PATTERN',
        help='run only the tests with this in their dotted name, such as '
        'test_role',
    )
    parser.add_argument(
        '--keep',
        action='store_true',
        help='run no tests: say how to log in, and stay until Ctrl-C or '
        'SIGTERM',
    )
    parser.add_argument(
        '--reuse',
        type=pathlib.Path,
        metavar='FOLDER',
        help='run the tests against the host that --keep left',
    )
    parser.add_argument(
        '--cache',
        type=pathlib.Path,
        default=image.default_cache(),
        help="where to keep the VM's system (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    os.environ['PATH'] = sandbox.search_path()
    programs = (*nested.PROGRAMS, *sandbox.PROGRAMS, 'ansible-playbook', 'git')
    missing = [name for name in programs if not shutil.which(name)]
    if missing:
        sys.exit(f'Install {", ".join(missing)} first: see bindep.txt.')
    if os.geteuid():
        sys.exit("The controller's namespaces need root.")
    # An exception, unlike the default action, also ends QEMU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    if arguments.reuse:
        return _test(arguments.reuse.resolve(), arguments.patterns)
    with rig.running(image.ensure(arguments.cache.resolve())) as folder:
        if arguments.keep:
            print(
                f'Log in with: ssh -F {rig.Rig.load(folder).machine}'
                '/ssh_config nested\n'
                f'Run tests with: --reuse {folder}\n'
                f'End it with: kill {os.getpid()}',
                flush=True,
            )
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
            return 0
        return _test(folder, arguments.patterns)


def _test(folder: pathlib.Path, patterns: list[str]) -> int:
    return subprocess.call(
        [
            *rig.Rig.load(folder).network,
            *(sys.executable, '-m', 'unittest', '--verbose'),
            *(f'-k{pattern}' for pattern in patterns),
            *(f'tests.hosts.{name}' for name in MODULES),
        ],
        cwd=sandbox.REPOSITORY,
        env={**os.environ, rig.VARIABLE: str(folder)},
    )


if __name__ == '__main__':
    sys.exit(main())
