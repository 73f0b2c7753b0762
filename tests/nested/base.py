"""The base of the tests that ``python -m tools.nested`` runs in its VM.

They change the machine as an operator would, so they run nowhere else.
"""

import contextlib
import os
import pathlib
import shutil
import subprocess
import sys
import traceback
import types

import fixtures
import libvirt
from lxml import etree
import testtools

import nova_priority
from tools.cloud import guest
from tools.cloud import waiting

BIN = pathlib.Path(sys.executable).parent
ETC = pathlib.Path(nova_priority.__file__).parent / 'etc'
UNITS = pathlib.Path('/etc/systemd/system')
HOOK = pathlib.Path('/etc/libvirt/hooks/qemu.d/nova-priority')
NOVA_CONF = pathlib.Path('/etc/nova/nova.conf')

CGROUPS = pathlib.Path('/sys/fs/cgroup')
V2 = (CGROUPS / 'cgroup.controllers').exists()
CPU = CGROUPS if V2 else CGROUPS / 'cpu'

HIGH = '/high_prio_machine'
LOW = '/low_prio_machine'
HIGH_SLICE = 'high_prio_machine.slice'
LOW_SLICE = 'low_prio_machine.slice'
MACHINE_SLICE = 'machine.slice'
SLICES = (LOW_SLICE, HIGH_SLICE, MACHINE_SLICE)
AGENT = 'nova-priority-agent.service'

#: The static weights of SLICES.
PROTECTED = ('idle', 400, 400)


def run(*argv, check=True):
    """Return a program's output."""
    done = subprocess.run(argv, capture_output=True, text=True, timeout=600)
    if check and done.returncode:
        raise AssertionError(f'{argv}: {done.stdout}{done.stderr}')
    return done.stdout.strip()


def has_controller(name):
    return V2 or (CGROUPS / name / 'cgroup.procs').exists()


def weight(unit):
    """Return 'idle', or a slice's weight, as the kernel has it."""
    path = CPU / unit
    try:
        if (path / 'cpu.idle').read_text() == '1\n':
            return 'idle'
    except FileNotFoundError:
        return None
    if V2:
        return int((path / 'cpu.weight').read_text())
    return round(int((path / 'cpu.shares').read_text()) / 10.24)


def weights():
    return tuple(map(weight, SLICES))


class _Libvirtd:
    """This machine's own daemon, in the shape that tools.cloud expects."""

    def __init__(self, directory):
        self.sandbox = types.SimpleNamespace(
            directory=directory, path=pathlib.Path
        )
        self.connection = libvirt.open('qemu:///system')

    def restart(self):
        self.connection.close()
        run('systemctl', 'restart', 'libvirtd')
        self.connection = libvirt.open('qemu:///system')
        # This waits until it has reconnected to each running domain.
        self.connection.getAllDomainStats(libvirt.VIR_DOMAIN_STATS_BLOCK)


class TestCase(testtools.TestCase):
    """Each test begins on a stock host, with the package alone installed."""

    #: Whether each domain gets an AppArmor profile. Compiling one takes twice
    #: as long as the rest of a start.
    CONFINED = False

    def setUp(self):
        super().setUp()
        if os.environ.get('NOVA_PRIORITY_NESTED') != '1':
            self.skipTest('Run this with: python -m tools.nested')
        self.directory = pathlib.Path(
            self.useFixture(fixtures.TempDir(rootdir='/var/tmp')).path
        )
        self.directory.chmod(0o755)
        self.addCleanup(self._restore_slices)
        self.daemon = _Libvirtd(self.directory)
        self.addCleanup(self._remove_domains)
        self.addOnException(self._explain)

    def _explain(self, exc_info):
        if isinstance(exc_info[1], self.skipException):
            return
        # The runner's own report comes when all tests have run, much later.
        traceback.print_exception(*exc_info)
        print(run('journalctl', '--lines=40', '--output=short-monotonic'))

    def _remove_domains(self):
        connection = self.daemon.connection
        with contextlib.closing(connection):
            guest.remove_all(connection)

    def _restore_slices(self):
        run('systemctl', 'stop', *SLICES)
        run('systemctl', 'revert', *SLICES)

    def install_file(self, path, text, mode=0o644):
        """Write a file that lasts as long as the test."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        self.addCleanup(path.unlink, missing_ok=True)

    def install_units(self, *names):
        for name in names:
            shutil.copy(ETC / 'systemd/system' / name, UNITS)
            self.addCleanup((UNITS / name).unlink)
        run('systemctl', 'daemon-reload')

    def install_slices(self):
        self.install_units(
            HIGH_SLICE, LOW_SLICE, 'nova-priority-weights.service'
        )

    def install_hook(self):
        wrapper = (ETC / 'libvirt/hooks/qemu.d/nova-priority').read_text()
        self.install_file(
            HOOK, wrapper.replace('\nHOOK=', f'\nHOOK={BIN}/'), mode=0o755
        )
        self.daemon.restart()

    def start_agent(self):
        unit = (ETC / 'systemd/system' / AGENT).read_text()
        self.install_file(
            UNITS / AGENT,
            unit.replace(
                '=nova-priority-agent', f'={BIN}/nova-priority-agent'
            ),
        )
        run('systemctl', 'daemon-reload')
        self.addCleanup(run, 'systemctl', 'stop', AGENT)
        run('systemctl', 'start', AGENT)

    def configure(self, mix=True, **options):
        """Write the worked example's nova.conf, with [priority] options."""
        lines = [
            '[compute]',
            'cpu_dedicated_set = 0-11',
            'cpu_shared_set = 12-13',
            f'cpu_priority_mix_enable = {mix}',
            '[priority]',
            *(f'{name} = {value}' for name, value in options.items()),
        ]
        self.install_file(NOVA_CONF, '\n'.join(lines) + '\n')

    def boot(self, name, partition=None, busy=False, **kwargs):
        """Start a domain: see ``tools.cloud.guest.domain_xml``.

        Unless it is to be busy it stays paused. Twice emulated, a guest
        would work for minutes before it first rests.
        """
        disk = self.directory / f'{name}.img'
        disk.write_bytes(guest.image(busy=True))
        console = self.directory / f'{name}.console'
        xml = guest.domain_xml(name, disk, console, partition, **kwargs)
        flags = 0 if busy else libvirt.VIR_DOMAIN_START_PAUSED
        self.define(etree.XML(xml)).createWithFlags(flags)
        return guest.Guest(self.daemon, name)

    def define(self, root):
        """Define a domain from its ``<domain>`` element."""
        if not self.CONFINED:
            etree.SubElement(root, 'seclabel', type='none', model='apparmor')
        xml = etree.tostring(root, encoding='unicode')
        return self.daemon.connection.defineXML(xml)

    def require_controller(self, name):
        """Skip the test if the kernel was built without a v1 controller."""
        if not has_controller(name):
            self.skipTest(f'This kernel has no {name} controller in cgroup v1')

    def set_generational_lru(self, value):
        switch = pathlib.Path('/sys/kernel/mm/lru_gen/enabled')
        self.addCleanup(switch.write_text, switch.read_text())
        switch.write_text(value)

    def assertBecomes(self, expected, read):
        try:
            waiting.until(lambda: read() == expected, repr(expected))
        except TimeoutError:
            self.assertEqual(expected, read())
