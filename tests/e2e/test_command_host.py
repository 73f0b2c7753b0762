"""``install``, ``check`` and ``status`` on real libvirt and cgroups."""

import json
import signal

from tests.e2e import base
from tools.cloud import agent
from tools.cloud import guest
from tools.cloud import libvirtd
from tools.cloud import waiting

CPU_SETS = {
    'cpu_dedicated_set': '0',
    'cpu_shared_set': '1',
    'cpu_priority_mix_enable': True,
}


class TestHost(base.TestCase):
    def setUp(self):
        super().setUp()
        self.box = self.make_sandbox()
        self.daemon = libvirtd.Libvirtd(self.box)
        self.agent = agent.Agent(self.box, CPU_SETS, cpu_waterline=50)
        self.command = [
            'nova-priority',
            '--config-file',
            self.agent.config_file,
        ]

    def run_json(self, *argv):
        done = self.box.run(*self.command, *argv, '-f', 'json', check=False)
        self.assertNotEqual('', done.stdout, done.stderr)
        return done.returncode, json.loads(done.stdout)

    def check(self):
        code, rows = self.run_json('check')
        self.assertEqual(
            code == 2, any(row['result'] == 'failure' for row in rows)
        )
        return {row['check']: row for row in rows}

    def assert_results(self, found, **wanted):
        self.assertEqual(
            wanted,
            {name: found[name.replace('_', ' ')]['result'] for name in wanted},
            found,
        )

    def status(self):
        code, shown = self.run_json('status')
        self.assertEqual(0, code)
        return {**shown, 'vms': {vm['domain']: vm for vm in shown['vms']}}

    def test_starved_then_unprotected_then_governed(self):
        # The sandbox has this folder's etc/libvirt in place of the machine's.
        self.box.run(*self.command, 'install', '--root', self.box.directory)
        self.box.bind(self.box.directory / 'etc/default', '/etc/default')
        self.daemon.start()
        high = guest.boot(
            self.daemon, 'high', '/high_prio_machine', '0', True, busy=False
        )
        # On the high VM's CPU alone, so that it can be starved.
        low = guest.boot(
            self.daemon, 'low', '/low_prio_machine', '0', busy=False
        )

        low.start_work()
        high.start_work()
        self.daemon.process.send_signal(signal.SIGSTOP)
        try:
            shown = waiting.until(self.status_when_starved, 'starvation')
        finally:
            self.daemon.process.send_signal(signal.SIGCONT)
            high.domain.suspend()
            low.domain.suspend()
        self.assertGreater(shown['vms']['low']['wait_per_run_percent'], 900)
        self.assertEqual('stopped', shown['host']['agent'])
        self.assertEqual(
            {'high': ('high', '0', 1), 'low': ('low', '0', 1)},
            {
                name: (vm['priority'], vm['cpus'], vm['vcpus'])
                for name, vm in shown['vms'].items()
            },
        )

        self.unprotect(low.cgroup().parent)
        found = self.check()
        self.assert_results(
            found,
            low_partition='failure',
            hook='success',
            weights='success',
            agent='warning',
            running_vms='warning',
            # This host runs no nova-compute.
            overrides='unknown',
        )
        self.assertIn(low.domain.UUIDString(), found['running vms']['details'])

        self.agent.start()
        waiting.until(
            lambda: self.agent.status()['resources']['waterline']['caps'],
            'a cap',
        )
        found = self.check()
        self.assert_results(found, agent='success', agent_waterline='success')
        self.assertIn('yields', found['low partition']['details'])

        watcher = self.box.spawn(
            'watch', *self.command, 'status', '--watch', '-f', 'json'
        )
        watcher.wait_until(
            lambda: watcher.log.read_text().count('\n') > 1, 'two documents'
        )
        for line in watcher.log.read_text().splitlines()[:2]:
            (cap,) = json.loads(line)['caps']
            self.assertEqual('waterline', cap['resource'])

    def status_when_starved(self):
        shown = self.status()
        high, low = shown['vms']['high'], shown['vms']['low']
        return high['use'] > low['use'] and low['wait_percent'] > 90 and shown

    def unprotect(self, partition):
        for name, value in [
            ('cpu.idle', '0'),
            ('cpu.shares', '1024'),
            ('cpu.weight', '100'),
        ]:
            if (partition / name).exists():
                (partition / name).write_text(value)
