"""``check --probe`` under systemd, with real libvirt and SMT."""

import contextlib
import pathlib
import signal
import subprocess

from nova_priority import conf
from nova_priority.checks import base as checks
from nova_priority.checks import probe as probe_check
from nova_priority.host import cgroups
from nova_priority.host import probe
from nova_priority.host import topology
from tests.nested import base
from tests.nested import test_libvirt_hosts
from tools.cloud import waiting

FEATURES = pathlib.Path('/sys/kernel/debug/sched/features')
CHECK = (base.BIN / 'nova-priority', 'check', '--probe', '-f', 'json')


def scopes():
    return base.run('systemctl', 'list-units', '--no-legend', f'{probe.NAME}*')


class ProbeTest(test_libvirt_hosts.TestCase):
    def setUp(self):
        super().setUp()
        # One core is dedicated, and the rest is shared.
        self.first, self.last = sorted(topology.cores()[-1])
        self.install_file(
            base.NOVA_CONF,
            f'[compute]\ncpu_dedicated_set = {self.first}-{self.last}\n'
            f'cpu_shared_set = 0-{self.first - 1}\n'
            'cpu_priority_mix_enable = True\n',
        )

    def assert_probe(self, result, words):
        (found,) = probe_check.probe(
            checks.CheckContext(conf.load(), cgroups.ROOT)
        )
        print(found.details)
        self.assertEqual(result, found.result, found)
        self.assertIn(words, found.details)
        self.assertBecomes('', scopes)

    def test_slice_units_then_a_late_kernel_then_no_protection(self):
        self.assert_probe('unknown', 'the partitions do not exist')
        self.assertEqual((None, None), base.weights()[:2])

        self.install_slices()
        self.assert_probe('success', 'as their slice units would')
        self.assertEqual(base.PROTECTED, base.weights())

        with self.without_wake_up_preemption():
            self.assert_probe('failure', 'does not yield at once')

        (base.CPU / base.LOW_SLICE / 'cpu.idle').write_text('0')
        # On v1, systemd writes its own weight whenever a scope starts.
        base.run(
            *('systemctl', 'set-property', '--runtime'),
            *(base.LOW_SLICE, 'CPUWeight=100'),
        )
        self.assert_probe('failure', 'not held back')
        self.assertEqual(100, base.weight(base.LOW_SLICE))

    @contextlib.contextmanager
    def without_wake_up_preemption(self):
        """Imitate a kernel whose idle class keeps its time slice."""
        FEATURES.write_text('NO_WAKEUP_PREEMPTION')
        try:
            yield
        finally:
            FEATURES.write_text('WAKEUP_PREEMPTION')

    def test_the_hook_alone_then_vms(self):
        self.install()
        self.assert_probe('unknown', 'nor a hook that was seen to work')
        base.run('systemctl', 'reload', 'libvirtd')
        self.wait_for_self_test()
        self.assert_probe('success', 'as the hook would')
        self.boot('low', base.LOW, cpuset=f'0-{self.last}')
        self.assert_probe('success', f'On CPU {self.last},')
        self.boot('high', base.HIGH, cpuset=str(self.first), pinned=True)
        self.assert_probe('unknown', 'or its SMT sibling')

    def test_a_vm_starts_beside_its_scopes_and_they_end_with_it(self):
        self.install_slices()
        with subprocess.Popen(CHECK, stdout=subprocess.DEVNULL) as process:
            try:
                waiting.until(
                    lambda: len(list(base.CPU.glob(f'*/{probe.NAME}*'))) == 2,
                    'the two scopes',
                )
                process.send_signal(signal.SIGSTOP)
                self.boot('low', base.LOW, cpuset=f'0-{self.last}')
                self.assertEqual(2, len(scopes().splitlines()))
            finally:
                process.kill()
        self.assertBecomes('', scopes)
