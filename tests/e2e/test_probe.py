"""``check --probe`` on this machine's kernel, in plain cgroups.

The VM that arrives is a stand-in: a state file and a process.
"""

import json
import os
import re
import signal

from nova_priority.host import hook_records
from nova_priority.host import probe
from tests.e2e import base
from tools.bench import standins
from tools.cloud import agent
from tools.cloud import libvirtd
from tools.cloud import machine
from tools.cloud import waiting


class TestProbe(base.TestCase):
    def setUp(self):
        super().setUp()
        # The rest of the machine must not keep the burner off its CPU.
        self.box = self.make_sandbox(favoured=True)
        self.cpu, shared = machine.two_cpus()
        cpu_sets = {
            'cpu_dedicated_set': self.cpu,
            'cpu_shared_set': shared,
            'cpu_priority_mix_enable': True,
        }
        self.agent = agent.Agent(self.box, cpu_sets)
        self.command = ['nova-priority', '--config-file']
        self.command.append(self.agent.config_file)
        self.check = [*self.command, 'check', '--probe', '-f', 'json']
        self.low = self.box.cgroups.root('cpu') / 'low_prio_machine.partition'

    def probe(self):
        done = self.box.run(*self.check, check=False)
        self.assertNotEqual('', done.stdout, done.stderr)
        self.assertEqual([], self.groups())
        return done.returncode, json.loads(done.stdout)

    def assert_row(self, rows, result, words):
        self.assertEqual(
            ('probe', result), (rows[0]['check'], rows[0]['result']), rows[0]
        )
        self.assertIn(words, rows[0]['details'])

    def groups(self):
        return list(self.low.parent.glob(f'*/{probe.NAME}'))

    def tasks(self):
        return [
            int(pid)
            for group in self.groups()
            for pid in (group / 'cgroup.procs').read_text().split()
        ]

    def start(self):
        """Start a probe, and suspend it once it has both of its tasks."""
        for name in ('low', 'high'):
            (self.low.parent / f'{name}_prio_machine.partition').mkdir(
                exist_ok=True
            )
        process = self.box.spawn('probe', *self.check)
        process.wait_until(lambda: len(self.tasks()) == 2, 'the two tasks')
        process.send_signal(signal.SIGSTOP)
        return process

    def finish(self, process):
        process.send_signal(signal.SIGCONT)
        process.wait()
        self.assertEqual([], self.groups())
        return json.loads(process.log.read_text())

    def test_protected_then_unprotected(self):
        daemon = libvirtd.Libvirtd(self.box)
        self.box.run(*self.command, 'install', '--root', self.box.directory)
        self.box.bind(self.box.directory / 'etc/default', '/etc/default')
        daemon.start()
        waiting.until(
            self.box.path(f'/{hook_records.FOLDER}/self-test.ok').exists,
            "the hook's self-test",
        )
        self.assertFalse(self.low.exists())

        _, rows = self.probe()
        self.assert_row(rows, 'success', 'made the partitions, as the hook')
        self.assertIn(f'On CPU {self.cpu},', rows[0]['details'])
        (low,) = [row for row in rows if row['check'] == 'low partition']
        self.assertIn('yields', low['details'])

        (self.low / 'cpu.idle').write_text('0')
        code, rows = self.probe()
        self.assert_row(rows, 'failure', 'not held back')
        self.assertEqual(2, code)
        self.assertEqual('0\n', (self.low / 'cpu.idle').read_text())
        # The weights are 100 and 400.
        taken = re.search(r'([\d.]+) % while', rows[0]['details'])[1]
        self.assertAlmostEqual(20, float(taken), delta=10)

    def test_it_gives_way_to_a_vm_and_admits_no_second_probe(self):
        process = self.start()
        second = self.box.run(*self.check, check=False)
        self.assert_row(json.loads(second.stdout), 'unknown', 'another probe')
        self.assertEqual(2, len(self.tasks()))

        state = self.box.path('/run/libvirt/qemu')
        state.mkdir(parents=True)
        pid = os.getpid()
        (state / 'vm.xml').write_bytes(
            standins.state_file(1, 'high', str(self.cpu), pid, [pid])
        )
        self.assert_row(self.finish(process), 'unknown', 'gave way to a VM')

    def test_it_stops_at_a_cap(self):
        process = self.start()
        for name in ('cpu.max', 'cpu.cfs_quota_us'):
            if (self.low / name).exists():
                (self.low / name).write_text('20000')
        self.assert_row(self.finish(process), 'unknown', 'ran into its cap')

    def test_nothing_outlives_a_signal(self):
        for number in (signal.SIGKILL, signal.SIGINT):
            process = self.start()
            os.killpg(process.pid, number)
            process.send_signal(signal.SIGCONT)
            process.wait()
            # A cgroup cannot go while it has a task.
            waiting.until(lambda: not self.groups(), 'the cgroups to go')
