import threading

import testtools

from nova_priority import weights
from nova_priority.agent import loop
from nova_priority.agent.cpu import protection as resource
from nova_priority.agent.cpu import spread
from nova_priority.host import lease
from nova_priority.host import protection
from nova_priority.host import systemd
from nova_priority.host import writer
from tests.unit import agent_base
from tests.unit import fake_host

KINDS = [resource.Protection]
MODE = 'sys/kernel/debug/sched/cgroup_mode'
RELEASE = 'proc/sys/kernel/osrelease'


def _pinned(count, demand=1.0, first=0):
    return [
        spread.Load(100, demand, frozenset([cpu]))
        for cpu in range(first, first + count)
    ]


def _weight(busy, over=64):
    raised = spread.next_weights({'high': spread.Use(busy, over)})
    return raised.get('high', weights.PER_CPU)


class SpreadTest(testtools.TestCase):
    def test_equal_pinned_vms_count_as_their_busy_cpus(self):
        self.assertEqual(1, spread.of([]))
        self.assertEqual(64, spread.of(_pinned(64)))
        self.assertEqual(32, spread.of(_pinned(64, demand=0.5)))

    def test_small_vm_beside_a_large_one_takes_half_of_the_weight(self):
        large = spread.Load(100, 32, frozenset(range(32)))
        self.assertEqual(32, spread.of([large]))
        self.assertEqual(2, spread.of([large, *_pinned(1, first=32)]))

    def test_quiet_vm_counts_as_if_it_had_just_woken(self):
        large = spread.Load(100, 32, frozenset(range(32)))
        quiet = _pinned(1, demand=0, first=32)
        self.assertEqual(2, spread.of([large, *quiet]))
        self.assertEqual(32, spread.of([*_pinned(32), *quiet]))

    def test_vms_that_crowd_a_few_cpus_count_as_those_cpus(self):
        crowd = [spread.Load(100, 1, frozenset([0, 1]))] * 20
        self.assertEqual(2, spread.of(crowd))

    def test_no_cpu_ever_gets_much_more_than_the_static_weight(self):
        for tenths in range(10, 2560):
            busy = tenths / 10
            for weight in _weight([busy] * 5, 256), _weight([256] * 5, busy):
                self.assertGreater(100 / (100 + weight / busy), 0.18)

    def test_burst_raises_nothing(self):
        self.assertEqual(400, _weight([1, 64, 64, 64, 64]))
        self.assertEqual(10000, _weight([64] * 5))

    def test_fall_late_in_a_cycle_is_answered_in_that_cycle(self):
        self.assertEqual(400, _weight([64, 64, 64, 64, 48]))
        # It was only a dip.
        self.assertEqual(10000, _weight([64, 64, 64, 48, 48]))


class ForeignMountTest(agent_base.TestCase):
    def test_cgroup2_of_a_network_plug_in_is_left_alone(self):
        self.make_host('v1', systemd_version=239)
        foreign = self.host.root / 'run/cilium/cgroupv2'
        self.host.mount(foreign, '', kind='cgroup2')
        self.add_vm('low')
        self.start(KINDS)
        self.run_for(3)
        calls = list(self.host.systemctl_calls)
        self.run_for(3)
        self.assertEqual(calls, self.host.systemctl_calls)
        self.assertTrue(self.report('protection').in_force)
        self.assertEqual([], list(foreign.glob('*.slice')))


class KernelTest(testtools.TestCase):
    def test_which_kernels_divide_a_weight(self):
        host = self.useFixture(fake_host.FakeHost())
        self.assertFalse(protection.splits_weights(host.root))
        for path, text, splits in [
            (RELEASE, '5.14.0-427.el9.x86_64', True),
            (RELEASE, '7.10.1', False),
            (RELEASE, '7.3.0', False),
            (MODE, 'up (smp) concur max tasks', True),
            (RELEASE, '7.2.0', True),
            # A distribution has backported the modes.
            (MODE, 'up smp (concur) max tasks', False),
        ]:
            host.put(path, text)
            self.assertIs(splits, protection.splits_weights(host.root), text)


class TestCase(agent_base.TestCase):
    def weight(self, vm_class='high'):
        return protection.read(self.host.partitions(), vm_class).weight


class RaisedTest(TestCase):
    """A high and an ordinary VM of 32 vCPUs each, on Linux 6.1."""

    def setUp(self):
        super().setUp()
        self.make_host()
        self.host.put(RELEASE, '6.1.0')
        self.add_vm('low')
        self.high = self.add_vm('high', 'high', '0-31', vcpus=32)
        self.ordinary = self.add_vm('ordinary', None, '32-63', vcpus=32)
        self.high.busy = 1.0
        self._account()

    def _account(self):
        super()._account()
        for vm in self.vms.values():
            if vm.vm_class != 'low':
                used = round(vm.run * vm.vcpus * 1e6)
                self.host.put(vm.cpu.parent / 'cpu.max', 'max 100000')
                self.host.put(
                    vm.cpu.parent / 'cpu.stat', f'usage_usec {used}\na 0'
                )

    def lease(self):
        return lease.read(self.host.root, lease.RAISED_PATH)

    def raise_weight(self):
        self.start(KINDS)
        self.run_for(2)
        self.assertEqual(10000, self.weight())

    def test_follows_the_busy_cpus_and_falls_in_one_cycle(self):
        self.raise_weight()
        self.assertEqual(400, self.weight(None))
        self.assertIn('raised to 10000', self.report('protection').summary)
        self.assertEqual(10000, self.metric('cpu_weight', priority='high'))
        self.assertIsNotNone(self.lease())

        self.high.busy = 8 / 32
        self.run_for(2 * loop.TICK)
        self.assertEqual(3200, self.weight())
        self.high.busy = 1 / 32
        self.run_for(loop.TICK)
        self.assertEqual(400, self.weight())
        self.assertIsNone(self.lease())
        self.assertEqual(0, self.report('protection').repairs)

    def test_kernel_that_scales_a_weight_itself_keeps_the_static_one(self):
        self.host.put(RELEASE, '7.3.0')
        self.start(KINDS)
        self.run_for(3)
        self.assertEqual(400, self.weight())

    def test_hook_leaves_it_alone_until_the_lease_expires(self):
        self.raise_weight()
        found = self.host.partitions()
        protection.apply(found, writer.Writer(strict=True), starting=True)
        self.assertEqual(10000, self.weight())
        self.now += lease.SECONDS
        protection.apply(found, writer.Writer(strict=True), starting=True)
        self.assertEqual(400, self.weight())

    def test_restore_ends_it_and_the_agent_can_go_on(self):
        self.raise_weight()
        self.now += lease.SECONDS
        self.high.run += lease.SECONDS
        protection.restore(self.host.partitions(), writer.Writer(strict=True))
        self.assertEqual(400, self.weight())
        self.run_for(loop.TICK)
        self.assertEqual(10000, self.weight())
        self.assertIsNotNone(self.lease())

    def test_next_agent_ends_it(self):
        self.raise_weight()
        self.start(KINDS)
        self.assertEqual(400, self.weight())
        self.assertIsNone(self.lease())

    def test_ordinary_weight_is_left_to_relief(self):
        self.ordinary.busy = 1.0
        self.raise_weight()
        self.assertEqual(10000, self.weight(None))
        self.agent._context.mechanism_before_relief = protection.IDLE
        self.host.put(self.ordinary.cpu.parent / 'cpu.weight', 100)
        self.run_for(1)
        self.assertEqual((10000, 100), (self.weight(), self.weight(None)))

    def test_refused_fall_is_reported_and_tried_again(self):
        self.raise_weight()
        self.high.busy = 0
        with self.refusing('cpu.weight'):
            self.run_for(1)
            self.assertFalse(self.report('protection').in_force)
        self.run_for(loop.TICK)
        self.assertEqual(400, self.weight())
        self.assertTrue(self.report('protection').in_force)


class StaticTest(TestCase):
    def test_refused_write_is_not_reported_as_protection(self):
        self.make_host()
        self.add_vm('low')
        with self.refusing('cpu.idle'):
            self.start(KINDS)
            for _ in range(10):
                self.run_for(loop.TICK)
                self.assertIn(
                    'not in force', self.report('protection').summary
                )
            self.assertEqual('none', self.agent.status().mechanism)
        self.run_for(2)
        self.assertEqual(
            'low VMs are in the idle class', self.report('protection').summary
        )

    def test_weights_of_the_first_release_are_lowered_in_systemd_too(self):
        self.make_host(systemd_version=252)
        for unit in ('high_prio_machine.slice', 'machine.slice'):
            systemd.set_properties(unit, CPUWeight=10000)
        self.start(KINDS)
        self.assertEqual((400, 400), (self.weight(), self.weight(None)))
        self.assertEqual(
            'set-property --runtime machine.slice CPUWeight=400',
            self.host.systemctl_calls[-1],
        )


class HungSystemdTest(TestCase):
    def setUp(self):
        super().setUp()
        self.make_host(systemd_version=252)
        self.caller = systemd.Caller()
        self.patch(systemd, '_caller', self.caller)
        self.answers = threading.Event()
        self.addCleanup(self.caller.close)
        self.addCleanup(self.answers.set)
        self.callers = []

    def replace_systemctl(self, before):
        run = writer.run

        def systemctl(command):
            self.callers.append(threading.current_thread())
            before()
            return run(command)

        self.patch(writer, 'run', systemctl)

    def test_no_resource_waits_for_it(self):
        def hang():
            if threading.current_thread() is not threading.main_thread():
                self.answers.wait()

        self.host.put('proc/meminfo', 'MemTotal: 8388608 kB')
        mounts = self.host.root / 'proc/self/mountinfo'
        mounts.write_text(
            mounts.read_text().replace(
                'cgroup2 rw', 'cgroup2 rw,memory_recursiveprot'
            )
        )
        top = self.host.top
        low = self.host.put(top / 'high_prio_machine.slice/memory.low', 0)
        self.add_vm('low')
        self.add_vm('high', 'high', '0', extra='<memory>1048576</memory>')
        self.replace_systemctl(hang)

        self.start(cpu_waterline=50)
        self.host.put(top / 'machine.slice/cpu.weight', 77)
        self.run_for(2)

        self.assertEqual((400, 400), (self.weight(), self.weight(None)))
        self.assertEqual('idle', self.agent.status().mechanism)
        self.assertNotEqual('0', low.read_text().strip())
        self.agent.release()
        self.assertEqual('0', low.read_text().strip())
        self.assertNotIn(threading.main_thread(), self.callers)

        # Once it answers, it is told the last value of each setting.
        del self.host.systemctl_calls[:]
        self.answers.set()
        self.caller.close()
        self.assertEqual(
            [
                'high_prio_machine.slice CPUWeight=400',
                'high_prio_machine.slice MemoryLow=0',
                'low_prio_machine.slice CPUWeight=idle',
                'machine.slice CPUWeight=400',
            ],
            sorted(
                {call.split(' ', 2)[2] for call in self.host.systemctl_calls}
            ),
        )

    def test_failed_call_is_reported_and_repeated_ever_less_often(self):
        pauses, reports = [], []

        def wait_for(predicate, timeout=None):
            if timeout is None:
                return real_wait_for(predicate)
            pauses.append(timeout)
            reports.append(systemd.failure())

        def fail():
            if len(pauses) < 7:
                raise writer.HostError('timed out')
            self.answers.set()

        real_wait_for = self.caller._changed.wait_for
        self.caller._changed.wait_for = wait_for
        self.replace_systemctl(fail)
        with systemd.in_background():
            systemd.set_properties('machine.slice', CPUWeight=400)
        self.assertTrue(self.answers.wait(60))
        self.caller.close()

        self.assertEqual([1, 2, 4, 8, 16, 30, 30], pauses)
        self.assertEqual({'timed out'}, set(reports))
        self.assertIsNone(systemd.failure())
        self.assertEqual(400, self.weight(None))
        self.assertEqual(1, self.log.output.count('timed out'))
