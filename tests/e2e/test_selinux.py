"""The SELinux module, with SELinux's own compiler and linker.

No kernel enforces it here. The base policy is a stand-in that has the names
of Fedora's, and /sys/fs/selinux is made of plain files.
"""

import pathlib
import subprocess

import fixtures
import testtools

from nova_priority import installation
from tests import command

BASE = """\
class process
class file
class dir
class fd
class fifo_file
sid kernel
common io { append execute getattr ioctl lock map open read write }
class process { sigchld transition }
class file inherits io
class dir inherits io { search }
class fd { use }
class fifo_file inherits io
sensitivity s0;
dominance { s0 }
category c0;
level s0:c0;
mlsconstrain file read (l1 eq l2);
attribute virt_driver_domain;
type virtqemud_t, virt_driver_domain;
type shell_exec_t;
%s
allow virtqemud_t self:fd use;
role system_r;
role system_r types virtqemud_t;
user system_u roles system_r level s0 range s0;
sid kernel system_u:system_r:virtqemud_t:s0
"""
HOOK_TYPES = 'type virt_hook_t; type virt_hook_unconfined_t;'


class SELinuxTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.kernel = self.root / 'sys/fs/selinux'
        self.kernel.mkdir(parents=True)
        (self.kernel / 'enforce').write_text('1')

    def load(self, types=HOOK_TYPES, with_module=False):
        (self.root / 'base.te').write_text(BASE % types)
        source = installation.SHIPPED / 'selinux/nova_priority.te'
        # The module's first lines give the commands that build it.
        commands = [
            line.split()[1:]
            for line in source.read_text().splitlines()
            if line.startswith(('#   checkmodule', '#   semodule_package'))
        ]
        (self.root / source.name).write_text(source.read_text())
        link = [
            'semodule_link',
            '-o',
            'base.pp',
            'base.pp',
            'nova_priority.pp',
        ]
        for argv in [
            *commands,
            ['checkmodule', '-M', '-o', 'base.mod', 'base.te'],
            ['semodule_package', '-o', 'base.pp', '-m', 'base.mod'],
            *([link] if with_module else []),
            ['semodule_expand', 'base.pp', self.kernel / 'policy'],
        ]:
            subprocess.run(argv, cwd=self.root, check=True)

    def install(self):
        return command.run(
            *('install', '--root', self.root, '--bin-dir', '/usr/bin'),
            *('-f', 'json'),
        )

    def runnable(self):
        hooks = self.root.glob('etc/libvirt/hooks/*/*')
        return sum(bool(path.stat().st_mode & 0o111) for path in hooks)

    def test_hooks_wait_for_the_module(self):
        self.load()
        result = self.install()
        self.assertEqual(1, result.code)
        self.assertIn('nova_priority.te', result.out)
        self.assertFalse((self.root / 'etc/libvirt').exists())
        self.assertTrue(any(self.root.glob('etc/systemd/system/*.slice')))

        self.load(with_module=True)
        self.assertEqual((0, 2), (self.install().code, self.runnable()))

    def test_hooks_that_are_there_are_disabled_until_it_is_loaded(self):
        self.load()
        (self.kernel / 'enforce').write_text('0')
        self.assertEqual((0, 2), (self.install().code, self.runnable()))
        (self.kernel / 'enforce').write_text('1')
        self.assertEqual((1, 0), (self.install().code, self.runnable()))
        self.load(with_module=True)
        self.assertEqual((0, 2), (self.install().code, self.runnable()))

    def test_policy_that_does_not_label_hooks_needs_no_module(self):
        self.load(types='')
        self.assertEqual((0, 2), (self.install().code, self.runnable()))
