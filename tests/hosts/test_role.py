"""The Ansible role against the host.

A run takes minutes there, so each test goes on from where the last one ended.
"""

import json
import os
import pathlib
import re
import shutil
import signal
import subprocess
import tempfile

import nova_priority
from tests.hosts import base
from tests.hosts import readme
from tools.cloud import sandbox
from tools.debian_host import rig
from tools.nested import vm

_ANSIBLE = sandbox.REPOSITORY / 'etc/ansible'
_STATE = '/var/lib/nova-priority-rollout'
_SECRET = 'correct-horse'
_OPERATORS_LINES = f'[cinder]\npassword = {_SECRET}-1\n'
_INSTALLED = dict.fromkeys(base.PACKAGES, nova_priority.__version__)


def _settings():
    return f'{readme.settings()}[service_user]\npassword = {_SECRET}-2\n'


class RoleTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def _start(self, playbook, *options, **variables):
        """Both hosts of the inventory are names for the one that there is."""
        inventory = self.folder / 'inventory.json'
        variables = {
            'ansible_host': vm.NAME,
            'ansible_python_interpreter': '/usr/bin/python3',
            'ansible_ssh_args': f'-F {self.host.machine.ssh_config}',
            'ansible_pipelining': True,
            'ansible_timeout': 300,
            'nova_priority_settings': _settings(),
            **variables,
        }
        hosts = {'first': None, 'second': None}
        inventory.write_text(
            json.dumps({'compute': {'hosts': hosts, 'vars': variables}})
        )
        return subprocess.Popen(
            ['ansible-playbook', '-vvv', '--diff', '-i', inventory]
            + [*options, _ANSIBLE / playbook],
            env={
                **os.environ,
                'ANSIBLE_HOME': str(self.folder),
                'LC_ALL': 'C.UTF-8',
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def _play(self, playbook, *options, fails=False, **variables):
        """Return the last error, and the number of changes on each host."""
        with self._start(playbook, *options, **variables) as play:
            output = play.stdout.read()
        end = output[-6000:]
        self.assertEqual(2 if fails else 0, play.returncode, end)
        self.assertNotIn(_SECRET, output)
        changes = re.findall(r'(?m)^(\w+) +: ok=\d+ +changed=(\d+)', output)
        return (
            output.rpartition('\nfatal: ')[2][:6000],
            {host: int(count) for host, count in changes},
        )

    def _nova(self):
        """Return what tells this run of nova-compute from any other."""
        self.assertEqual(
            'active', self.host.unit('nova-compute', 'ActiveState')
        )
        return self.host.unit('nova-compute', 'InvocationID')

    def assertNovaWasNotStarted(self):
        self.assertEqual(
            'inactive', self.host.unit('nova-compute', 'ActiveState')
        )

    def _state(self):
        return self.host.versions(), self.host.read(base.NOVA_CONF)

    def _stock(self):
        return {}, self.host.stock_config + _OPERATORS_LINES

    def test_1_check_mode_changes_nothing(self):
        self.host.reset()
        self.host.configure(_OPERATORS_LINES)
        _, changes = self._play('rollout.yml', '--check', '--limit=first')
        self.assertGreater(changes['first'], 0)
        self.assertEqual(self._stock(), self._state())
        self.assertNovaWasNotStarted()
        self.host.run(f'test ! -e {_STATE}')

    def test_2_interrupted_run_is_completed(self):
        permissions = self.host.run(f'stat -c "%U %G %a" {base.NOVA_CONF}')
        with self._start('rollout.yml', '--limit=first') as play:
            for line in play.stdout:
                if re.match('TASK .*Run the agent', line):
                    os.killpg(play.pid, signal.SIGTERM)
        versions, config = self._state()
        self.assertEqual(_INSTALLED, versions)
        self.assertIn(_settings(), config)
        self.assertNovaWasNotStarted()

        self._play('rollout.yml', '--limit=first')
        self._nova()
        self.assertEqual((versions, config), self._state())
        self.assertEqual(
            permissions, self.host.run(f'stat -c "%U %G %a" {base.NOVA_CONF}')
        )
        self.assertNotIn(_SECRET, self.host.run('journalctl'))

    def test_3_second_run_changes_nothing(self):
        before = self._nova(), self._state()
        _, changes = self._play('rollout.yml', '--limit=second')
        self.assertEqual({'second': 0}, changes)
        self.assertEqual(before, (self._nova(), self._state()))

    def _build_newer_packages(self):
        for name in base.PACKAGES:
            tree = self.folder / name
            subprocess.check_call(['dpkg-deb', '-R', rig.package(name), tree])
            control = tree / 'DEBIAN/control'
            control.write_text(
                control.read_text().replace(nova_priority.__version__, '99')
            )
            subprocess.check_output(['dpkg-deb', '-b', tree, self.folder])

    def test_4_failed_check_undoes_an_upgrade_and_stops(self):
        before = self._state()
        self._build_newer_packages()
        error, changes = self._play(
            'rollout.yml',
            fails=True,
            nova_priority_package_dir=str(self.folder),
            nova_priority_settings=(
                f'{_settings()}[DEFAULT]\nreserved_host_cpus = 4\n'
            ),
        )
        self.assertIn('reserved_host_cpus', error)
        self.assertIn('The host was rolled back.', error)
        self.assertEqual(['first'], list(changes))
        self.assertIn(
            'status installed nova-priority-host:all 99',
            self.host.read('/var/log/dpkg.log'),
        )
        self.assertEqual(before, self._state())
        self._nova()
        self.assertEqual(
            '600', self.host.run(f'stat -c %a {_STATE}/*.json | sort -u')
        )

    def test_5_rollback_spares_a_vm_on_lent_cpus(self):
        self.controller.wait_for_sale()
        self.addCleanup(self.controller.delete_all)
        self.controller.boot(
            re.sub('(?m)^openstack server create db .*', '', readme.boot())
        )
        low = self.controller.domain('batch')
        pid = self.host.pid(low)

        error, _ = self._play('rollback.yml', '--limit=first', fails=True)
        self.assertIn('only in part', error)
        self.assertIn(low, error)
        self.assertEqual(pid, self.host.pid(low))
        self.assertHeldBack(low)
        versions, config = self._state()
        self.assertEqual(_INSTALLED, versions)
        self.assertNotRegex(config, '(?m)^low_inventory')

        # It is not squeezed onto the two shared CPUs.
        self.controller.run('openstack server reboot --hard batch')
        self.controller.domain('batch')
        self.assertNotEqual(pid, self.host.pid(low))
        self.assertIn("cpuset='0-13'", self.host.run(f'virsh dumpxml {low}'))
        self.assertHeldBack(low)

    def test_6_rollback_ends_at_stock_nova(self):
        base.until(
            lambda: not self.controller.lent_providers(), 'the sale to end'
        )
        self._play('rollback.yml', '--limit=first')
        self.assertEqual(self._stock(), self._state())
        nova = self._nova()

        _, changes = self._play('rollback.yml')
        self.assertEqual({'first': 0, 'second': 0}, changes)
        self.assertEqual(nova, self._nova())
