"""The deb, handled by the system's own apt and dpkg."""

import os
import subprocess

import testtools

from tests.packages import base
from tests.packages import lifecycle

_NAMES = 'nova-priority-host python3-nova-priority'
# With no input, a question about a configuration file makes dpkg fail.
_APT = 'apt-get --yes --no-install-recommends -o Dpkg::Use-Pty=0'
# It loads what nova-compute does as it starts, and more once the package is
# gone. Each module that is left and has overrides would then fail to load.
_NOVA_COMPUTE = f"""
import nova.cmd.compute, nova.compute.manager, nova.virt.libvirt.driver
import os, sys
from nova_priority.overrides import seams
assert os.system('{_APT} remove {_NAMES} >/dev/null 2>&1') == 0
import nova.virt.ironic.patcher
guest = nova.virt.libvirt.config.LibvirtConfigGuest()
guest.virt_type = 'qemu'
guest.to_xml()
print(*(name for name in seams.MODULES if name not in sys.modules))
"""


class DebTest(lifecycle.Tests, testtools.TestCase):
    kind = 'deb'
    library_dir = '/usr/lib/python3/dist-packages'

    def install(self):
        return self.system.attempt(f'{_APT} install /mnt/*.deb')

    def upgrade(self):
        return self.system.attempt(f'{_APT} install --reinstall /mnt/*.deb')

    def verify(self):
        return self.system.attempt(f'dpkg --verify {_NAMES}')

    def remove(self, variable=''):
        return self.system.attempt(f'{variable} {_APT} remove {_NAMES}')

    def test_the_agent_starts_and_a_purge_leaves_nothing(self):
        base.succeeded(self.install())
        self.assertIn(f'start {base.AGENT}', self.calls())
        self.system.run(
            f'systemctl is-enabled {base.AGENT}\n'
            'nova-priority --config-file /etc/nova/nova.conf install'
        )
        self.system.write('/var/lib/nova-priority/history', '')
        base.succeeded(self.remove())
        self.assertIn(f'stop {base.AGENT}', self.calls())
        self.system.run(
            'ls /etc/default/nova-priority /var/lib/nova-priority/history\n'
            f'{_APT} purge {_NAMES}'
        )
        self.assertEqual(
            '', self.system.run('find /etc /usr /var -name "*nova?priority*"')
        )

    def test_a_controller_gets_no_hook_and_no_unit(self):
        self.system.run(f'{_APT} install /mnt/python3-*.deb')
        self.assertIn(self.library_dir, self.system.nova_loads())
        self.assertEqual([], self.calls())
        self.assertFalse(self.system.exists(base.HOOK))

    def test_a_running_nova_compute_has_all_that_it_needs(self):
        base.succeeded(self.install())
        self.assertEqual(
            'nova.scheduler.host_manager',
            self.system.run('python3 -', _NOVA_COMPUTE).splitlines()[-1],
        )

    def test_the_man_pages_say_all_that_help_does(self):
        base.succeeded(self.install())
        commands = self.system.run(
            'sed -n "/nova_priority.commands/,/^$/s/ = .*//p" '
            f'{self.library_dir}/nova_priority-*/entry_points.txt | tr _ " "'
        ).splitlines()
        self.assertIn('server set', commands)
        for program in base.PROGRAMS:
            source = self.system.run(
                f'zcat /usr/share/man/man8/{program}.8.gz'
            )
            page = base.output(
                *('man', '--warnings', '--local-file', '-'),
                input=source,
                env={**os.environ, 'MANWIDTH': '1000', 'LC_ALL': 'C'},
            )
            more = commands if program == 'nova-priority' else []
            for command in ['', *more]:
                text = self.system.run(
                    f'COLUMNS=1000 {program} {command} --help'
                )
                # The page has a section for each command in place of a list.
                text = text.partition('\nCommands:')[0]
                text = text.replace('usage: ', '').replace('::', ':')
                for paragraph in text.split('\n\n'):
                    self.assertIn(base.words(paragraph), base.words(page))


class LintianTest(testtools.TestCase):
    def test_it_finds_nothing(self):
        done = subprocess.run(
            ['lintian', '--fail-on', 'error,warning', *base.build('deb')],
            capture_output=True,
            text=True,
        )
        self.assertEqual((0, ''), (done.returncode, done.stdout))
