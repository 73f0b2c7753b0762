"""The probe's decisions. tests/e2e and tests/nested run its measurement."""

import os

import fixtures
import testtools

from nova_priority import conf
from nova_priority import cpus
from nova_priority import yielding
from nova_priority.checks import base
from nova_priority.checks import probe
from nova_priority.host import lease
from tests.unit import fake_host

MS = 0.001
ALONE = yielding.Sample(0.05 * MS, 0, 0, met=0, overrun=0)
AT_ONCE = ALONE._replace(burner=0.4 * MS, met=1)
AFTER_A_SLICE = AT_ONCE._replace(wait=3 * MS, burner=3.4 * MS, overrun=3 * MS)
AFTER_ANOTHER_TASK = AT_ONCE._replace(wait=3 * MS)
HELD_BACK = ALONE._replace(run=100 * MS)
A_FIFTH = ALONE._replace(run=80 * MS, wait=20 * MS, burner=20 * MS)


class JudgeTest(testtools.TestCase):
    def judge(
        self,
        beside,
        alone=(ALONE,),
        working=HELD_BACK,
        mechanism='idle',
        mixing=True,
    ):
        found = yielding.Measurement(alone * 100, beside * 100, [working])
        return probe.judge(yielding.summarise(found), 7, mechanism, mixing)

    def assert_is(self, result, words, found):
        self.assertEqual(result, found.result, found)
        self.assertIn(words, found.details)

    def test_a_late_kernel(self):
        late = [AT_ONCE, AFTER_A_SLICE, AFTER_A_SLICE]
        found = self.judge(late)
        self.assert_is('failure', '0.00 ms alone and 3.00 ms beside', found)
        self.assertIn('Update the kernel', found.fix)
        for options in ({'mechanism': 'weight'}, {'mixing': False}):
            self.assert_is('warning', 'at once', self.judge(late, **options))

    def test_prompt_wake_ups_do_not_excuse_a_burner_that_takes_time(self):
        found = self.judge([AT_ONCE], working=A_FIFTH)
        self.assert_is('failure', '20.0 % while the high task was', found)

    def test_the_burner_is_not_blamed_for_other_tasks(self):
        found = self.judge([AT_ONCE, AFTER_ANOTHER_TASK])
        self.assert_is('success', 'at 0 % of them', found)

    def test_no_success_unless_the_burner_ran(self):
        for beside in ([ALONE], []):
            self.assert_is('unknown', 'kept the burner', self.judge(beside))

    def test_late_alone_too(self):
        found = self.judge([AFTER_ANOTHER_TASK], alone=[AFTER_ANOTHER_TASK])
        self.assert_is('unknown', 'without the burner too', found)


class ChoiceTest(testtools.TestCase):
    """The cores are 0-1, which is shared, and 2-3, 4-5 and 6-7."""

    def setUp(self):
        super().setUp()
        self.host = self.useFixture(fake_host.FakeHost(cpus=8))
        for cpu in range(8):
            self.put_cpus(
                f'cpu{cpu}/topology/thread_siblings_list',
                cpus.to_spec({cpu, cpu ^ 1}),
            )
        for name in ('low', 'high'):
            (self.host.top / f'{name}_prio_machine.partition').mkdir()
        self.euid = self.mock('os.geteuid', 0)
        self.counts = self.mock('nova_priority.host.procfs.has_schedstat', 1)
        self.measure = self.mock(
            'nova_priority.host.probe.measure',
            yielding.Measurement([ALONE], [AT_ONCE] * 100, [HELD_BACK]),
        )

    def mock(self, name, value):
        return self.useFixture(
            fixtures.MockPatch(name, return_value=value)
        ).mock

    def put_cpus(self, name, spec):
        self.host.put(f'sys/devices/system/cpu/{name}', spec)

    def run_vm(self, partition, cpuset, more=''):
        self.host.put(
            'run/libvirt/qemu/vm.xml',
            f'<domstatus pid="{os.getpid()}"><domain><name>vm</name>'
            f'<vcpu cpuset="{cpuset}">1</vcpu>{more}<resource><partition>'
            f'/{partition}machine</partition></resource></domain></domstatus>',
        )

    def probe(self, dedicated='cpu_dedicated_set = 2-7'):
        path = self.host.put(
            'nova.conf', f'[compute]\ncpu_shared_set = 0-1\n{dedicated}'
        )
        options = conf.load([f'--config-file={path}'])
        self.measure.reset_mock()
        (found,) = probe.probe(base.CheckContext(options, self.host.root))
        return found

    def assert_uses(self, cpu):
        self.assertIn(f'On CPU {cpu},', self.probe().details)
        self.assertEqual(cpu, self.measure.call_args[0][1])

    def assert_refuses(self, words, **options):
        found = self.probe(**options)
        self.assertEqual('unknown', found.result)
        self.assertIn(words, found.details)
        self.measure.assert_not_called()

    def test_it_avoids_the_cores_of_all_but_floating_low_vms(self):
        emulator = '<cputune><emulatorpin cpuset="6"/></cputune>'
        iothread = (
            '<iothreads>1</iothreads>'
            '<cputune><iothreadpin iothread="1" cpuset="6"/></cputune>'
        )
        for cpu, *vm in [
            (5, 'high_prio_', '7'),
            (5, 'high_prio_', '6'),
            (5, 'high_prio_', '2', emulator),
            (5, '', '2', iothread),
            (3, '', '0-1,5-6'),
            (7, '', '0-1'),
            (7, 'low_prio_', '0-7'),
            (7, 'low_prio_', ''),
            (5, 'low_prio_', '6-7'),
            (5, 'low_prio_', '0-7', emulator),
        ]:
            self.run_vm(*vm)
            self.assert_uses(cpu)
        self.run_vm('', '')
        self.assert_refuses('VMs use each dedicated CPU (2-7)')

    def test_it_avoids_offline_and_isolated_cpus(self):
        self.put_cpus('online', '0-5')
        self.put_cpus('isolated', '3-5')
        self.assert_uses(2)
        self.put_cpus('isolated', '2-5')
        self.assert_refuses('offline or isolated')

    def test_a_vm_whose_cpus_it_cannot_learn(self):
        self.host.add_vm('high_prio_machine.partition')
        self.assert_refuses('which CPUs qemu-1-vm.libvirt-qemu uses')

    def test_other_obstacles(self):
        self.assert_refuses('no dedicated CPUs', dedicated='')
        lease.grant(600, 'a low VM is starting', self.host.root)
        self.assert_refuses('a low VM is starting')
        self.counts.return_value = False
        self.assert_refuses('does not count')
        self.euid.return_value = 1000
        self.assert_refuses('needs root')

    def test_it_does_not_stand_in_for_a_hook_that_never_ran(self):
        low = self.host.top / 'low_prio_machine.partition'
        low.rename(self.host.top / 'other')
        self.host.put('etc/libvirt/hooks/qemu', 'nova-priority').chmod(0o755)
        self.assert_refuses('nor a hook that was seen to work')
        self.assertFalse(low.exists())
