"""Run tests/nested in a VM with systemd, AppArmor and real libvirt."""

import argparse
import contextlib
import os
import pathlib
import shutil
import signal
import sys
import time

from tools.nested import hosts
from tools.nested import image
from tools.nested import payload
from tools.nested import vm

PROGRAMS = ('debootstrap', 'mke2fs', 'qemu-system-x86_64', 'ssh', 'unshare')


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='python -m tools.nested', description=__doc__
    )
    parser.add_argument(
        'patterns',
        nargs='*',
        metavar='PATTERN',
        help='run only the tests with this in their dotted name, such as '
        'test_slices',
    )
    parser.add_argument(
        '--cgroups',
        choices=vm.CGROUPS,
        default='v2',
        help='the layout to boot with (default: %(default)s)',
    )
    parser.add_argument(
        '--kernel',
        choices=image.KERNELS,
        default=vm.Host().kernel,
        help='the Linux to boot (default: %(default)s)',
    )
    parser.add_argument(
        '--cpus',
        type=int,
        default=vm.Host().cpus,
        help='fewer are faster, but some tests need %(default)s',
    )
    way = parser.add_mutually_exclusive_group()
    way.add_argument(
        '--keep',
        action='store_true',
        help='run no tests: say how to log in, and stay until Ctrl-C or '
        'SIGTERM',
    )
    way.add_argument(
        '--reuse',
        type=pathlib.Path,
        metavar='FOLDER',
        help='install the present code in the VM that --keep left, and run '
        'the tests there',
    )
    parser.add_argument(
        '--cache',
        type=pathlib.Path,
        default=image.default_cache(),
        help="where to keep the VM's system (default: %(default)s)",
    )
    parser.add_argument(
        '--timeout',
        type=float,
        default=3600,
        metavar='SECONDS',
        help='how long the tests may run (default: %(default)s)',
    )
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    os.environ['PATH'] += ':/usr/sbin:/sbin'
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    if missing:
        sys.exit(f'Install {", ".join(missing)} first: see bindep.txt.')
    if os.geteuid():
        sys.exit("Building the VM's system needs root.")
    # An exception, unlike the default action, also ends QEMU.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    system = image.ensure(arguments.cache.resolve())
    host = vm.Host(arguments.kernel, arguments.cgroups, arguments.cpus)
    if arguments.keep:
        _keep(system, host)
        return 0
    patterns, timeout = arguments.patterns, arguments.timeout
    if arguments.reuse:
        machine, began = vm.Machine(arguments.reuse), time.monotonic()
        payload.install(system, machine)
        report = payload.run_tests(machine, patterns, timeout)
        seconds = time.monotonic() - began
        summary = hosts.Summary(str(machine.describe()), seconds, report)
    else:
        summary = hosts.test(system, patterns, timeout, host)
    print('', *summary.lines(), sep='\n')
    return 0 if summary.passed else 1


def _keep(system: image.Image, host: vm.Host) -> None:
    print('Booting. This takes a minute or more.', flush=True)
    with vm.boot(system, host) as machine:
        payload.install(system, machine)
        print(
            f'Log in with: ssh -F {machine.ssh_config} {vm.NAME}\n'
            f'Run tests with: --reuse {machine.folder}\n'
            f'End it with: kill {os.getpid()}',
            flush=True,
        )
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


if __name__ == '__main__':
    sys.exit(main())
