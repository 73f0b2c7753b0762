"""``check --probe`` under systemd, with real libvirt and SMT."""

import contextlib
import json
import os
import pathlib
import signal
import subprocess

from nova_priority.host import probe
from nova_priority.host import topology
from tests.nested import base
from tools.cloud import waiting

FEATURES = pathlib.Path('/sys/kernel/debug/sched/features')
CHECK = (base.BIN / 'nova-priority', 'check', '--probe', '-f', 'json')


def scopes():
    return base.run('systemctl', 'list-units', '--no-legend', f'{probe.NAME}*')


class ProbeTest(base.TestCase):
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
        row = json.loads(base.run(*CHECK, check=False))[0]
        print(row['details'])
        self.assertEqual(('probe', result), (row['check'], row['result']), row)
        self.assertIn(words, row['details'])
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
        self.install_hook()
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
                os.kill(process.pid, signal.SIGSTOP)
                self.boot('low', base.LOW, cpuset=f'0-{self.last}')
                self.assertEqual(2, len(scopes().splitlines()))
            finally:
                process.kill()
        self.assertBecomes('', scopes)
