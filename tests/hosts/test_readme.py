"""On a fresh Debian host, the README alone leads to a protected high VM."""

from lxml import etree

import nova_priority
from tests.hosts import base
from tests.hosts import readme
from tools.nested import vm

# Prints how long each vCPU 0 has run so far, in nanoseconds.
_RUN_TIMES = """
for pid in {pids}; do
    thread=$(grep -l '^CPU 0/' /proc/$pid/task/*/comm)
    cut -d' ' -f1 ${{thread%comm}}schedstat
done
"""


class ReadmeTest(base.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.host.install()
        cls.host.configure(readme.settings())
        cls.restarted = cls.host.attempt(readme.restart())
        if cls.restarted.returncode:
            return
        cls.controller.wait_for_sale()
        cls.addClassCleanup(cls.controller.delete_all)
        cls.controller.boot(readme.boot())
        cls.high = cls.controller.domain('db')
        cls.low = cls.controller.domain('batch')

    def _xml(self, domain):
        return etree.fromstring(self.host.run(f'virsh dumpxml {domain}'))

    def test_each_command_succeeds(self):
        self.assertEqual(
            0,
            self.restarted.returncode,
            self.restarted.stdout + self.restarted.stderr,
        )

    def test_apparmor_confines_libvirt(self):
        pid = self.host.unit('libvirtd', 'MainPID')
        self.assertEqual(
            'libvirtd (enforce)',
            self.host.run(f'cat /proc/{pid}/attr/current'),
        )

    def test_check_passes_beside_the_vms(self):
        report = self.host.check('--probe')
        self.assertEqual(0, report.exit_code, report)
        for name in 'overrides', 'nova-compute', 'hook', 'probe':
            self.assertTrue(report.details(name, 'success'), report)

    def test_vms_are_placed_by_priority(self):
        name, weight = self.host.slice_of(self.high)
        self.assertEqual('high_prio_machine.slice', name)
        self.assertGreaterEqual(weight, 400)
        self.assertHeldBack(self.low)
        self.assertEqual(
            ['0-13'], self._xml(self.low).xpath('/domain/vcpu/@cpuset')
        )

    def _set_to_work(self, domain, working):
        key = 'KEY_W' if working else 'KEY_R'
        self.host.run(f'virsh send-key {domain} {key}')

    def _start_work(self, domain):
        (log,) = self._xml(domain).xpath('devices/serial/log/@file')

        def works():
            self._set_to_work(domain, True)
            return '...' in self.host.read(log)

        self.addCleanup(self._set_to_work, domain, False)
        base.until(works, f'{domain} to work')

    def _run_times(self):
        """Return the seconds that the high and the low vCPU get of ten."""
        pids = f'{self.host.pid(self.high)} {self.host.pid(self.low)}'
        script = _RUN_TIMES.format(pids=pids)
        high, low, high_after, low_after = map(
            int, self.host.run(f'{script}sleep 10{script}').split()
        )
        return (high_after - high) / 1e9, (low_after - low) / 1e9

    def test_low_vm_yields_and_borrows(self):
        self._start_work(self.high)
        self._start_work(self.low)
        # Left to itself, the low vCPU would move to one of 13 idle CPUs.
        (cpu,) = self._xml(self.high).xpath('cputune/vcpupin/@cpuset')
        self.addCleanup(
            self.host.run,
            f'virsh vcpupin {self.low} 0 0-13 --live',
        )
        self.host.run(f'virsh vcpupin {self.low} 0 {cpu} --live')

        high, low = self._run_times()
        print(f'high {high:.2f} s, low {low:.2f} s ... ', end='', flush=True)
        self.assertGreater(high, 5)
        self.assertLess(low, high / 10)

        self.addCleanup(self.host.run, f'virsh resume {self.high}')
        self.host.run(f'virsh suspend {self.high}')
        self.assertGreater(self._run_times()[1], 5)

    def test_controller_sees_the_host(self):
        def reported():
            report = base.Report(
                self.controller.attempt('nova-priority check --fleet -f json')
            )
            # The host reports the new partition with its next update.
            return report.rows[0]['protection'] != 'unused' and report

        report = base.until(reported, "the host's update")
        self.assertEqual(0, report.exit_code, report)
        self.assertEqual(
            [(vm.NAME, nova_priority.__version__, True, 'idle')],
            [
                (row['host'], row['version'], row['mixing'], row['protection'])
                for row in report.rows
            ],
        )
