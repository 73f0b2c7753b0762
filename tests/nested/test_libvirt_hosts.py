"""The hook and ``check`` under AppArmor, and with a modular daemon."""

import pathlib
import shutil

import libvirt

from nova_priority import conf
from nova_priority import installation
from nova_priority.agent.readings import snapshot
from nova_priority.checks import base as checks
from nova_priority.checks import protection
from nova_priority.host import hook_records
from nova_priority.host import libvirt_daemon
from tests.nested import base
from tools.cloud import waiting

ROOT = pathlib.Path('/')


class TestCase(base.TestCase):
    def setUp(self):
        super().setUp()
        nova_conf = (
            '[compute]\ncpu_dedicated_set = 0\ncpu_shared_set = 1\n'
            'cpu_priority_mix_enable = True\n'
        )
        self.install_file(base.NOVA_CONF, nova_conf)
        shutil.rmtree(ROOT / hook_records.FOLDER, ignore_errors=True)

    def install(self, root=ROOT, bin_dir=base.BIN):
        """Install the hooks alone, so that nothing else protects a VM."""
        for step in installation.plan_install(root, str(bin_dir), []):
            if 'hooks' in step.path.parts:
                installation.carry_out([step])
                self.addCleanup(step.path.unlink, missing_ok=True)

    def assert_check(self, check, result, words='.'):
        # The whole command also imports Nova, which takes minutes here.
        site = checks.CheckContext(conf.load(), ROOT)
        found = list(check(site, snapshot.Watcher(site.conf, ROOT).take()))
        self.assertEqual(result, found[0].result, found)
        self.assertRegex(f'{found[0].details} {found[0].fix}', words)

    def assert_hook(self, result, words):
        self.assert_check(protection.hook, result, words)

    def wait_for_self_test(self):
        def has_ended():
            records = hook_records.read(ROOT)
            return records.called and not records.is_testing()

        waiting.until(has_ended, 'the self-test')


class AppArmorTest(TestCase):
    def test_program_in_a_virtualenv(self):
        self.assertEqual('libvirtd', libvirt_daemon.find().apparmor_profile())
        self.install()
        base.run('systemctl', 'reload', 'libvirtd')
        self.wait_for_self_test()
        self.assert_hook('success', 'self-test of libvirtd')
        self.boot('high', base.HIGH)
        self.assertEqual(base.PROTECTED, base.weights())

        # The profile refuses the program when the script runs it directly.
        text = base.HOOK.read_text()
        base.HOOK.write_text(text.replace('/usr/bin/env "', '"'))
        self.assertTrue(self.boot('low', base.LOW).domain.isActive())
        self.assert_hook('failure', "126.*AppArmor's profile libvirtd")


class ModularTest(TestCase):
    """Debian has no virtqemud, so a copy of libvirtd runs under that name.

    Both are built from one source, which has all the code that calls hooks.
    """

    UNIT = """\
[Unit]
Conflicts=libvirtd.service
Requires=virtlogd.socket

[Service]
Type=notify
ExecStart={program} --pid-file /run/virtqemud.pid
ExecReload=/bin/kill -HUP $MAINPID
KillMode=process
"""
    SOCKETS = (
        'libvirtd.socket',
        'libvirtd-ro.socket',
        'libvirtd-admin.socket',
    )

    def test_advice_and_the_missing_reload(self):
        program = self.directory / 'virtqemud'
        shutil.copy('/usr/sbin/libvirtd', program)
        self.install_file(
            base.UNITS / 'virtqemud.service', self.UNIT.format(program=program)
        )
        base.run('systemctl', 'daemon-reload')
        self.addCleanup(self.daemon.restart)
        self.addCleanup(base.run, 'systemctl', 'start', *self.SOCKETS)
        self.addCleanup(base.run, 'systemctl', 'stop', 'virtqemud')
        base.run('systemctl', 'stop', *self.SOCKETS)
        base.run('systemctl', 'start', 'virtqemud')
        # The daemon ignores a reload until it answers.
        libvirt.open('qemu:///system').close()

        self.install()
        self.assert_hook(
            'failure',
            "virtqemud has not been reloaded.*'systemctl reload virtqemud'",
        )
        base.run('systemctl', 'reload', 'virtqemud')
        self.wait_for_self_test()
        self.assert_hook('success', 'self-test of virtqemud')
