"""What ``check`` says of the hook. tests/nested has real libvirt daemons."""

import os
import pathlib
import shutil
import subprocess
import time
import types

import fixtures
import testtools

from nova_priority import conf
from nova_priority import installation
from nova_priority.checks import base
from nova_priority.checks import hook
from nova_priority.host import hook_records
from nova_priority.host import libvirt_daemon
from tests import releases

HOUR = 3600


class TestCase(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.now = time.time()

    def put(self, name, text='', hours=0):
        """:param hours: its time, counted from when the hook was installed."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        os.utime(str(path), (0, self.now + hours * HOUR))
        return path

    def start_daemon(self, name='libvirtd', hours=1, unit=None):
        self.put(f'run/{name}.pid', '9', hours)
        self.put('proc/9/comm', f'{name}\n')
        self.put('proc/9/cgroup', f'0::/system.slice/{unit or name}.service\n')


class AdviceTest(TestCase):
    def assert_advises(self, words):
        self.assertIn(words, libvirt_daemon.reload_advice(self.root))

    def test_names_the_daemon_and_a_command_that_works_now(self):
        self.assert_advises('start libvirtd')
        self.put('run/systemd/system/x')
        self.assert_advises("'systemctl start libvirtd'")
        self.put('run/libvirt/virtqemud-sock')
        self.assert_advises("'systemctl start virtqemud'")
        self.start_daemon('virtqemud')
        self.assert_advises("'systemctl reload virtqemud'")
        self.start_daemon('libvirtd')
        self.assert_advises("'systemctl reload libvirtd'")
        self.start_daemon(unit='kolla-nova_libvirt-container')
        self.assert_advises("'kill -HUP 9'")

    def test_never_names_a_process_that_is_not_the_daemon(self):
        self.start_daemon(unit='other')
        for name, text in [('proc/9/comm', 'sshd'), ('run/libvirtd.pid', '')]:
            self.put(name, text)
            self.assertIsNone(libvirt_daemon.find(self.root).pid)


class HookTest(TestCase):
    def setUp(self):
        super().setUp()
        self.program = self.put('venv/nova-priority-hook')
        self.install(self.root, self.program.parent)
        self.config = conf.create()
        self.config([], default_config_files=[], default_config_dirs=[])
        self.config.set_override('cpu_priority_mix_enable', True, 'compute')
        self.vms = []

    def install(self, root, bin_dir):
        steps = installation.plan_install(root, str(bin_dir), [])
        installation.carry_out(steps)

    def record(self, name, hours, status='0', message='/etc/nova/nova.conf'):
        operation = 'self-test' if 'self-test' in name else 'prepare'
        text = f'{operation}\nvm\n{status}\n{message}\n'
        return self.put(f'{hook_records.FOLDER}/{name}', text, hours)

    def assert_finds(self, result, words):
        site = base.CheckContext(self.config, self.root)
        host = types.SimpleNamespace(high=self.vms, low=[])
        (found,) = hook.hook(site, host)
        self.assertEqual(result, found.result, found)
        self.assertRegex(f'{found.details} {found.fix}', words)

    def test_only_a_run_since_the_install_is_a_success(self):
        self.start_daemon()
        self.assert_finds('unknown', 'systemctl reload libvirtd')
        self.record('self-test.ok', -1)
        self.record('called', 2)
        self.assert_finds('unknown', r'last called it at .* \(prepare of vm')
        self.record('self-test.ok', 1)
        self.assert_finds('success', 'last worked at .*self-test.*last called')

    def test_settings_that_changed_since_it_worked(self):
        self.record('self-test.ok', 1)
        self.put(f'etc/{installation.DEFAULTS}', "NOVA_PRIORITY_CONFIG='", 2)
        self.assert_finds('unknown', 'default/nova-priority has changed')
        self.record('self-test.ok', 3)
        self.assert_finds('success', 'last worked')

    def test_daemon_that_was_not_reloaded(self):
        self.start_daemon('virtqemud', hours=-2)
        self.assert_finds('failure', 'not been reloaded.*reload virtqemud')
        # It ran the hook before an upgrade, so it knows that there is one.
        self.record('called', -1)
        self.assert_finds('unknown', 'reload virtqemud')

    def test_priority_vm_that_started_without_the_hook(self):
        state = self.root / 'run/libvirt/qemu/a.b.xml'
        self.vms = [types.SimpleNamespace(name='a.b', state_file=str(state))]
        self.put(state.with_name('a.b.pid'), hours=-1)
        self.assert_finds('unknown', 'not been seen')
        self.put(state.with_name('a.b.pid'), hours=1)
        self.assert_finds('failure', 'a.b has started since')

    def test_failure_stands_until_its_kind_or_a_self_test_succeeds(self):
        for cure in ('prepare-low.ok', 'self-test.ok'):
            self.record('prepare-low.failed', 1, '3', 'vm prepare: No cgroup')
            self.record('started-low.ok', 2)
            self.record('prepare-high.ok', 2)
            self.assert_finds('failure', r'of vm\): No cgroup\.')
            path = self.record(cure, 3)
            self.assert_finds('success', 'last failed at .* No cgroup')
            path.unlink()

    def test_each_cause_is_named(self):
        self.start_daemon()
        for status, label, words in [
            ('126', 'libvirtd (enforce)', "AppArmor's profile libvirtd"),
            ('126', 'libvirtd (complain)', r'noexec\. Correct'),
            ('127', '', 'virtualenv.*OpenStack-Ansible'),
            ('1', '', 'The error. The exit status was 1'),
            ('', '', '/run may be full'),
        ]:
            self.put('proc/9/attr/current', label)
            self.record('self-test.failed', 1, status, 'The error')
            self.assert_finds('failure', words)

    def test_virtualenv_deleted_since_the_last_success(self):
        self.record('self-test.ok', 1)
        self.program.unlink()
        self.assert_finds('failure', 'cannot find.*OpenStack-Ansible')

    def test_self_test_is_waited_for_but_not_for_ever(self):
        self.record('self-test.ok', 1)
        self.put(f'{hook_records.FOLDER}/called', 'self-test\n', 2)
        with fixtures.MockPatchObject(hook, '_TEST_SECONDS', -1):
            self.assert_finds('unknown', 'has not ended')
        sleep = self.useFixture(fixtures.MockPatch('time.sleep')).mock
        sleep.side_effect = lambda _: self.record('self-test.ok', 3)
        self.assert_finds('success', 'last worked')

    def test_hook_that_found_no_configuration(self):
        self.record('self-test.ok', 1, message='')
        self.assert_finds('warning', "none of Nova's configuration")

    def test_scripts_that_leave_no_record(self):
        name = f'etc/{installation.HOOK}'
        self.put(name, 'exec nova-priority-hook "$@"')
        self.assert_finds('unknown', 'a wrapper of your own')
        old = next(iter(releases.stored('host.json')))['installed'][name]
        self.put(name, old.replace('\nHOOK=', f'\nHOOK={self.program} #'))
        self.assert_finds('unknown', 'earlier release')

    def test_old_libvirt(self):
        self.put('usr/lib64/libvirt.so.0.6000.0')
        self.assert_finds('failure', 'before 6.5')

    def test_selinux_without_the_module(self):
        self.put('sys/fs/selinux/enforce', '1')
        self.put('sys/fs/selinux/policy', 'virt_hook_t virtqemud_t')
        self.assert_finds('failure', 'SELinux.*nova_priority.te')
        self.install(self.root, self.program.parent)
        self.assert_finds('warning', 'SELinux.*not in use')

    def test_only_the_files_of_libvirts_container_count(self):
        self.start_daemon(unit='docker')
        inside = self.put('proc/9/root/opt/nova-priority-hook').parents[1]
        self.record('self-test.ok', 1)
        self.assert_finds('warning', "not installed in libvirt's container")
        self.install(inside, '/opt')
        shutil.copytree(str(self.root / 'run'), str(inside / 'run'))
        self.assert_finds('warning', '/run/nova-priority of its own')
        shutil.rmtree(str(inside / 'run'))
        (inside / 'run').symlink_to(self.root / 'run')
        self.assert_finds('success', 'last worked')


class DaemonHookTest(TestCase):
    """A shell with a daemon's name stands for that daemon."""

    def calls(self, daemon, operation, user=0, name=installation.DAEMON_HOOK):
        script = (installation.SHIPPED / installation.DAEMON_HOOK).read_text()
        self.put(name, script).chmod(0o755)
        self.put('bin/id', f'#!/bin/sh\necho {user}').chmod(0o755)
        for each in (installation.HOOK, installation.ONLY_HOOK):
            # Its pipe stays open until the test in the background has ended.
            self.put(each, f'#!/bin/sh\necho {each} $1 $2 >&5').chmod(0o755)
        shell = self.root / daemon
        if not shell.exists():
            shell.symlink_to('/bin/sh')
        return subprocess.check_output(
            [str(shell), '-c', f'{name} - {operation} 5>&1 && :'],
            cwd=str(self.root),
            env={'PATH': str(self.root / 'bin')},
        ).decode()

    def test_only_the_hosts_qemu_daemon_tests_the_hook(self):
        for daemon in ('libvirtd', 'virtqemud'):
            for operation in ('start', 'reload'):
                self.assertEqual(
                    f'{installation.HOOK} {daemon} self-test\n',
                    self.calls(daemon, operation),
                )
        self.assertEqual('', self.calls('libvirtd', 'shutdown'))
        self.assertEqual('', self.calls('virtnetworkd', 'start'))
        self.assertEqual('', self.calls('virtqemud', 'start', user=1000))

    def test_old_libvirt_tests_its_only_hook(self):
        found = self.calls(
            'libvirtd', 'start', name=installation.ONLY_DAEMON_HOOK
        )
        self.assertEqual(installation.ONLY_HOOK, found.split()[0])
