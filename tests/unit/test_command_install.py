import hashlib
import os
import pathlib
import subprocess

import fixtures
import testtools

from nova_priority import installation
from tests import command
from tests import releases
from tests.unit import test_hook

HOOK = f'etc/{installation.HOOK}'
ONLY_HOOK = f'etc/{installation.ONLY_HOOK}'
DAEMON_HOOK = f'etc/{installation.DAEMON_HOOK}'
DEFAULTS = f'etc/{installation.DEFAULTS}'
LOW_SLICE = 'etc/systemd/system/low_prio_machine.slice'
AGENT_UNIT = 'etc/systemd/system/nova-priority-agent.service'


class InstallTestCase(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.bin_dir = self.root / 'my venv;&/bin'

    def install(self, *argv, code=0):
        where = ['--root', self.root, '--bin-dir', self.bin_dir]
        result = command.run('install', *where, *argv, '-f', 'json')
        self.assertEqual(code, result.code, result.err)
        return {
            str(pathlib.Path(row['path']).relative_to(self.root)): row[
                'action'
            ]
            for row in result.json
        }

    def put(self, name, text=''):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def files(self):
        return {path for path in self.root.rglob('*') if not path.is_dir()}


class TestInstall(InstallTestCase):
    def test_dry_run_install_repeat_update_and_remove(self):
        planned = self.install('--dry-run')
        self.assertEqual({'create'}, set(planned.values()))
        self.assertEqual(set(), self.files())

        self.assertEqual(planned, self.install())
        self.assertEqual({self.root / name for name in planned}, self.files())
        self.assertEqual({'unchanged'}, set(self.install().values()))
        self.assertEqual('update', self.install('--bin-dir', '/opt')[HOOK])

        self.install('--remove', '--dry-run')
        self.assertEqual(len(planned), len(self.files()))
        self.install('--remove')
        self.assertEqual(set(), self.files())

    def hook_output(self):
        self.put(
            self.bin_dir / 'nova-priority-hook',
            '#!/bin/sh\necho "$NOVA_PRIORITY_CONFIG $2"\n',
        ).chmod(0o755)
        wrapper = test_hook.rooted(self.root / HOOK, self.root)
        return subprocess.check_output(
            ['/bin/sh', '-c', wrapper, HOOK, 'vm', 'migrate', 'begin', '-'],
            input=b'<partition>/low_prio_machine</partition>',
            env={},
        )

    def test_hook_runs_this_installation_with_its_configuration(self):
        self.install('--config-file', '/a b.conf', '--config-dir', '/c')
        self.assertEqual(b'/a b.conf:/c migrate', self.hook_output())

    def test_defaults_with_any_line_end(self):
        for end in '', ' \n', '\r\n':
            for value in '/a:/c', "'/a:/c'":
                self.put(DEFAULTS, f'NOVA_PRIORITY_CONFIG={value}{end}')
                self.assertEqual('unchanged', self.install()[DEFAULTS])
                self.assertEqual(b'/a:/c migrate', self.hook_output())

    def test_defaults_that_the_hook_and_the_agent_read_apart_are_named(self):
        for line in (
            b'export NOVA_PRIORITY_CONFIG=/a',
            b'NOVA_PRIORITY_CONFIG = /a',
            b'NOVA_PRIORITY_CONFIG=/a b',
            b'NOVA_PRIORITY_CONFIG="/a"  # Why',
            b'\xef\xbb\xbfNOVA_PRIORITY_CONFIG=/a',
        ):
            self.put(DEFAULTS).write_bytes(line)
            self.assertEqual('keep', self.install(code=1)[DEFAULTS])
        self.put(DEFAULTS, '#export NOVA_PRIORITY_CONFIG=/a\n')
        self.assertNotIn(DEFAULTS, self.install())

    def test_agent_unit_names_this_installation(self):
        self.install('--config-file', '/a b.conf')
        lines = (self.root / AGENT_UNIT).read_text().splitlines()

        self.assertIn(f'EnvironmentFile=-/{DEFAULTS}', lines)
        commands = [
            line
            for line in lines
            if line.startswith('Exec') and 'nova-priority' in line
        ]
        self.assertNotEqual([], commands)
        for line in commands:
            self.assertIn(f'{self.bin_dir}/nova-priority-agent"', line)

    def test_files_of_the_operator_are_never_touched(self):
        own = self.put(ONLY_HOOK, 'own')
        self.install()
        hook, masked = self.root / HOOK, self.root / LOW_SLICE
        edited = hook.read_text().replace('PATH=', 'PATH=/opt:', 1)
        hook.write_text(edited)
        masked.unlink()
        masked.symlink_to('/dev/null')

        for argv in ([], ['--remove']):
            done = self.install(*argv, code=1)
            self.assertEqual(['keep', 'keep'], [done[HOOK], done[LOW_SLICE]])
        self.assertEqual({own, hook, masked}, self.files())
        self.assertEqual(['own', edited], [own.read_text(), hook.read_text()])

    def test_old_libvirt_gets_its_only_hook_and_keeps_it_on_upgrade(self):
        old = self.put('usr/lib64/libvirt.so.0.6000.0')
        self.assertEqual('create', self.install()[ONLY_HOOK])
        old.rename(old.with_name('libvirt.so.0.10000.0'))
        self.assertTrue(installation.runs_hook_folder(self.root))
        done = self.install()
        self.assertNotIn(HOOK, done)
        self.assertEqual('unchanged', done['etc/libvirt/hooks/daemon'])
        self.assertEqual(
            dict.fromkeys(done, 'remove'), self.install('--remove')
        )

    def test_old_libvirt_with_a_daemon_hook_of_the_operator(self):
        self.put('usr/lib64/libvirt.so.0.6000.0')
        own = self.put('etc/libvirt/hooks/daemon', 'own')
        self.install()
        self.install('--remove')
        self.assertEqual('own', own.read_text())

    def test_old_libvirt_with_a_hook_of_the_operator(self):
        self.put('usr/lib/x86_64-linux-gnu/libvirt.so.0.4005.0')
        self.put(ONLY_HOOK, 'own')
        done = self.install(code=1)
        self.assertEqual(['keep', 'create'], [done[ONLY_HOOK], done[HOOK]])

        self.put(ONLY_HOOK, f'/{HOOK} "$@"')
        self.assertNotIn(ONLY_HOOK, self.install())

    def test_removal_keeps_a_wrapper_that_another_hook_calls(self):
        self.install()
        for name in ONLY_HOOK, 'etc/libvirt/hooks/qemu.d/mine':
            caller = self.put(name, f'exec /{HOOK} "$@"')
            self.assertEqual('keep', self.install('--remove', code=1)[HOOK])
            self.assertTrue((self.root / HOOK).exists())
            caller.unlink()
        self.assertEqual({HOOK: 'remove'}, self.install('--remove'))

    def test_upgrade_keeps_the_configuration_unless_given_another(self):
        self.install('--config-file', '/a b.conf', '--config-dir', '/c')
        self.assertEqual({'unchanged'}, set(self.install().values()))
        self.install('--config-file', '/d.conf')
        self.assertEqual(['/d.conf'], installation.installed_config(self.root))

    def test_defaults_of_the_operator_count_and_are_never_rewritten(self):
        text = '# Mine\nNOVA_PRIORITY_CONFIG="/a b.conf:/c" \n'
        path = self.put(DEFAULTS, text)
        self.assertEqual('unchanged', self.install()[DEFAULTS])
        self.assertEqual(
            ['/a b.conf', '/c'], installation.installed_config(self.root)
        )
        result = command.run(
            *('install', '--root', self.root, '--bin-dir', self.bin_dir),
            *('--config-file', '/d.conf'),
        )
        self.assertEqual(1, result.code)
        self.assertIn("NOVA_PRIORITY_CONFIG='/d.conf'", result.err)
        self.install('--remove')
        self.assertEqual(text, path.read_text())

    def assert_stays(self, words, *argv):
        before = self.files()
        result = command.run('install', '--root', self.root, '--remove', *argv)
        self.assertEqual((1, before), (result.code, self.files()))
        self.assertRegex(result.err, f'{words}.* add --force')

    def test_removal_is_refused_while_the_host_mixes(self):
        mixing = '[compute]\ncpu_priority_mix_enable = %s\n'
        self.install()
        usual = self.put('etc/nova/nova.conf', mixing % True)
        self.assert_stays('Mixing is on')
        usual.write_text(mixing % 'perhaps')
        self.assert_stays('Cannot tell')
        usual.unlink()

        other = self.put('other.conf', mixing % True)
        self.assert_stays('Mixing is on', '--config-file', other)
        self.install('--config-file', '/other.conf')
        self.assert_stays('Mixing is on')
        self.install('--remove', '--force')
        self.assertEqual({other}, self.files())

    def test_removal_is_refused_while_a_priority_vm_runs(self):
        state = (
            f'<domstatus pid="{os.getpid()}"><domain><name>vm1</name>'
            '<resource><partition>/%s</partition></resource></domain>'
            '</domstatus>'
        )
        self.install()
        for partition in 'high_prio_machine', 'low_prio_machine':
            path = self.put('run/libvirt/qemu/vm1.xml', state % partition)
            self.assert_stays(r'running \(vm1\)')
        path.write_text(state % 'machine')
        self.install('--remove')
        self.assertEqual({path}, self.files())

    def test_skylark_keeps_its_slices(self):
        self.put('usr/lib/systemd/system/skylarkd.service')
        self.assertEqual('skip', self.install()[LOW_SLICE])
        self.assertFalse((self.root / LOW_SLICE).exists())

    def test_path_that_systemd_would_misread(self):
        result = command.run(
            'install', '--root', self.root, '--bin-dir', '/%h'
        )
        self.assertEqual((1, set()), (result.code, self.files()))
        self.assertIn("'/%h'", result.err)


class TestPackagedHost(InstallTestCase):
    """A package is unpacked over what release 1.0.0 installed."""

    def setUp(self):
        super().setUp()
        self.bin_dir = '/usr/bin'
        self.install()
        (self.root / 'usr/lib').mkdir(parents=True)
        (self.root / 'etc/systemd').rename(self.root / 'usr/lib/systemd')
        self.package = {path: path.read_bytes() for path in self.files()}

    def assert_package_is_whole(self):
        self.assertEqual(
            self.package, {path: path.read_bytes() for path in self.package}
        )

    def test_takes_over_and_keeps_the_paths_and_the_agent_enabled(self):
        old = next(iter(releases.stored('host.json')))['installed']
        for name, text in old.items():
            # As that release stored --config-file and --config-dir.
            body = ''.join(text.splitlines(True)[:-1])
            line = 'NOVA_PRIORITY_CONFIG=/a b.conf:/c'
            if name == AGENT_UNIT:
                body = body.replace('\nType', f'\nEnvironment="{line}"\nType')
            digest = hashlib.sha256(body.encode()).hexdigest()
            seal = f'# Written by "nova-priority install". sha256:{digest}\n'
            self.put(
                f'{name}.rpmorig' if name == HOOK else name,
                body + seal,
            )
        link = self.root / 'etc/systemd/system/multi-user.target.wants'
        link.mkdir()
        link /= 'nova-priority-agent.service'
        link.symlink_to(f'/{AGENT_UNIT}')

        self.install()

        self.assertEqual(
            {*self.package, link, self.root / DEFAULTS}, self.files()
        )
        self.assert_package_is_whole()
        self.assertEqual(
            ['/a b.conf', '/c'], installation.installed_config(self.root)
        )
        self.assertEqual(
            f'/usr/lib/systemd/system/{link.name}', os.readlink(str(link))
        )
        self.assertEqual({'unchanged', 'skip'}, set(self.install().values()))

    def test_edited_unit_stays_and_is_named(self):
        self.put(LOW_SLICE, 'mine')
        self.assertEqual('keep', self.install(code=1)[LOW_SLICE])

    def test_another_copy_neither_hides_nor_removes_the_package(self):
        result = command.run(
            'install', '--root', self.root, '--bin-dir', '/usr/local/bin'
        )
        self.assertEqual(1, result.code)
        self.assertIn('A package has installed', result.err)
        self.assertEqual(
            {HOOK: 'keep', DAEMON_HOOK: 'keep'},
            self.install('--remove', '--force', code=1),
        )
        self.assertEqual(set(self.package), self.files())
        self.assert_package_is_whole()
