"""The figures for wait and for lent time, in ``status`` and the metrics."""

import time

from nova_priority import conf
from nova_priority import overview
from nova_priority.agent.accounts import accountant
from nova_priority.agent.readings import snapshot
from nova_priority.host import procfs
from tests.unit import agent_base

LENT = 'cpu_lent_dedicated_seconds_total'


class UsageTest(agent_base.TestCase):
    def setUp(self):
        super().setUp()
        self.make_host()
        #: How busy each CPU is. The others are idle.
        self.load = {}
        self.patch(
            procfs,
            'idle_seconds_by_cpu',
            lambda: {
                n: self.now * (1 - self.load.get(n, 0)) for n in range(8)
            },
        )
        self.patch(procfs, 'has_schedstat', lambda: True)

    def status(self):
        self.start([])
        self.patch(time, 'sleep', self.run_for)
        watcher = snapshot.Watcher(
            conf.load([self.write_conf()]), self.host.root
        )
        return overview.measure(watcher.take(), self.host.root, 2)

    def test_status_shows_wait_by_both_formulas(self):
        half, _ = self.add_vm('half'), self.add_vm('idle')
        half.busy, half.eager = 0.5, True
        self.assertEqual(
            [(50, 100), (0, 0)],
            [
                (vm.wait_percent, vm.wait_per_run_percent)
                for vm in self.status().vms
            ],
        )

    def test_use_of_shared_cpus_is_not_lent(self):
        self.add_vm('low').busy = 1
        self.add_vm('high', 'high', '0').busy = 0.5
        self.load = {0: 0.5, 6: 1}
        host = self.status().host
        self.assertEqual(
            (1, 0), (host['cpu_lent'], host['cpu_lent_dedicated'])
        )

    def test_work_of_the_host_is_not_lent(self):
        self.add_vm('low', cpuset='6-7').busy = 1
        self.load = {0: 1, 6: 1}
        self.assertEqual(0, self.status().host['cpu_lent_dedicated'])

    def test_metric_counts_the_dedicated_cpus_alone(self):
        self.add_vm('low', vcpus=2).busy = 0.75
        self.add_vm('high', 'high', '0').busy = 0.5
        self.add_vm('floating', None, '6-7').busy = 1
        self.load = {0: 1, 6: 1, 7: 1}
        self.start([accountant.Accountant])
        self.run_for(9.8)
        self.assertAlmostEqual(15, self.metric('cpu_lent_seconds_total'))
        self.assertAlmostEqual(5, self.metric(LENT))
