"""The agent as a systemd service, with no slice units and no hook."""

import json
import pathlib
import urllib.request

from prometheus_client import parser

from nova_priority.agent import status
from tests.nested import base
from tools.cloud import waiting

ALL_CPUS = set(range(14))
#: What the default floor, 1 % of the host, comes to.
FLOOR = 0.14
STATUS = pathlib.Path('/run/nova-priority/status.json')


def cap():
    """Return how many CPUs the low VMs may use, or None for any."""
    name = 'cpu.max' if base.V2 else 'cpu.cfs_quota_us'
    quota = (base.CPU / base.LOW_SLICE / name).read_text().split()[0]
    return None if quota in ('max', '-1') else int(quota) / 100000


def metric(name):
    with urllib.request.urlopen('http://127.0.0.1:9847/metrics') as response:
        families = parser.text_string_to_metric_families(
            response.read().decode()
        )
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f'nova_priority_{name}'
    )


def ask(command):
    return json.loads(
        base.run(base.BIN / 'nova-priority', command, '-fjson', check=False)
    )


def unit_property(name):
    return base.run('systemctl', 'show', '--value', f'-p{name}', base.AGENT)


def weights_in_systemd():
    shown = base.run(
        'systemctl', 'show', '--value', '-pCPUWeight', *base.SLICES
    )
    return shown.split()


class AgentTest(base.TestCase):
    def _reload(self, **options):
        self.configure(**options)
        base.run('systemctl', 'reload', base.AGENT)

    def test_protection_and_waterline(self):
        self.configure()
        self.start_agent()
        self.assertEqual((None, None), base.weights()[:2])

        self.boot('low', base.LOW, cpuset='0-13')
        self.assertBecomes(base.PROTECTED, base.weights)
        # The agent's call to systemd has not cost the VM its own cgroups.
        self.assertTrue(
            any((base.CPU / base.LOW_SLICE).glob('*/libvirt/vcpu0'))
        )

        for unit in base.SLICES:
            base.run(
                'systemctl', 'set-property', '--runtime', unit, 'CPUWeight=77'
            )
        self.assertBecomes(base.PROTECTED, base.weights)
        waiting.until(lambda: metric('repairs_total') >= 3, 'the count')

        self._reload(cpu_waterline=50)
        waiting.until(lambda: FLOOR < (cap() or 0) <= 7, 'half of the host')
        self._reload(cpu_waterline=0)
        self.assertBecomes(FLOOR, cap)

        # The agent tells systemd a moment after it has written the cgroups.
        # On v1, systemd cannot end the idle class, so nothing was to repair.
        low = 'idle' if base.V2 else '77'
        self.assertBecomes([low, '400', '400'], weights_in_systemd)
        base.run('systemctl', 'daemon-reload')
        self.assertEqual(base.PROTECTED, base.weights())
        self.assertBecomes(FLOOR, cap)

        base.run('systemctl', 'stop', base.AGENT)
        self.assertEqual('success', unit_property('Result'))
        self.assertIsNone(cap())
        base.run('systemctl', 'daemon-reload')
        self.assertEqual(base.PROTECTED, base.weights())

    def test_smt_isolation_and_a_killed_agent(self):
        self.require_controller('cpuset')
        self.configure(smt_isolation=True)
        self.start_agent()
        low = self.boot('low', base.LOW, cpuset='0-13')
        high = self.boot('high', base.HIGH, cpuset='2', pinned=True, busy=True)
        off_the_core = [ALL_CPUS - {2, 3}]

        self.assertBecomes(off_the_core, low.vcpu_affinity)
        self.assertEqual('0-13', low.xml().find('vcpu').get('cpuset'))
        self.assertIsNone(low.xml().find('cputune'))
        base.run('systemctl', 'daemon-reload')
        self.assertBecomes(off_the_core, low.vcpu_affinity)

        high.domain.suspend()
        self.assertBecomes([ALL_CPUS], low.vcpu_affinity)
        high.domain.resume()
        self.assertBecomes(off_the_core, low.vcpu_affinity)

        # No later agent has reason to confine the VM, or to leave it so.
        self.configure()
        base.run('kill', '-KILL', unit_property('MainPID'))
        self.assertBecomes([ALL_CPUS], low.vcpu_affinity)
        self.assertBecomes('active', lambda: unit_property('ActiveState'))
        self.assertEqual(base.PROTECTED, base.weights())

    def test_weight_follows_the_busy_cpus(self):
        # This VM's kernel divides a weight among them.
        self.configure()
        self.start_agent()
        self.boot('low', base.LOW, cpuset='0-13')
        first, _ = (
            self.boot(f'high{cpu}', base.HIGH, True, cpuset=cpu, pinned=True)
            for cpu in '24'
        )
        raised = ('idle', 800, 400)
        self.assertBecomes(raised, base.weights)
        first.domain.suspend()
        self.assertBecomes(base.PROTECTED, base.weights)
        first.domain.resume()
        self.assertBecomes(raised, base.weights)

        base.run('systemctl', 'stop', base.AGENT)
        self.assertEqual(base.PROTECTED, base.weights())

    def test_relief_lets_a_starved_vm_start(self):
        self.require_controller('cpuset')
        self.configure(
            cpu_waterline=0, cpu_waterline_floor=0.1, relief_max_seconds=3600
        )
        self.start_agent()
        first = self.boot('first', base.LOW, cpuset='0-13')
        self.assertBecomes(0, lambda: metric('relief_active'))
        self.assertBecomes(0.014, cap)
        reliefs = metric('reliefs_total')

        self.boot('second', base.LOW, cpuset='0-13')

        waiting.until(lambda: metric('reliefs_total') > reliefs, 'relief')
        self.assertBecomes(base.PROTECTED, base.weights)
        self.assertBecomes([ALL_CPUS], first.vcpu_affinity)

    def test_forecast_and_accounts_work_within_the_unit(self):
        self.set_generational_lru('n')
        self.configure(low_allocation_ratio=2)
        self.boot('high', base.HIGH, cpuset='2', pinned=True)
        self.boot('low', base.LOW, busy=True, cpuset='4-5')
        self.start_agent()

        # The agent serves metrics from its first cycle on.
        waiting.until(STATUS.exists, 'the status file')
        self.assertBecomes(22, lambda: metric('sellable_vcpus'))
        forecast = ask('forecast')
        self.assertEqual(
            (11, 1), (forecast['lendable_cpus'], forecast['pinned_cpus'])
        )
        reports = status.read().resources.values()
        self.assertEqual(
            [] if base.has_controller('cpuset') else ['relief'],
            [each.feature for report in reports for each in report.missing],
        )
        waiting.until(
            lambda: metric('cpu_lent_dedicated_seconds_total') > 4, 'lending'
        )

        # It saves the accounts as it stops.
        base.run('systemctl', 'stop', base.AGENT)
        total = ask('report')['total']
        self.assertEqual(22, total['sellable_vcpus'])
        self.assertEqual(base.V2, total['lent_is_estimate'])
        self.assertGreater(total['lent_cpu_hours'], 0)

    def test_bad_option_stops_the_service_for_good(self):
        self.configure(cpu_waterline='half')
        self.addCleanup(base.run, 'systemctl', 'reset-failed')
        self.assertRaises(AssertionError, self.start_agent)

        self.assertBecomes('failed', lambda: unit_property('ActiveState'))
        self.assertEqual('0', unit_property('NRestarts'))
        self.assertIn(
            'Invalid [priority] cpu_waterline',
            base.run('journalctl', f'--unit={base.AGENT}'),
        )
