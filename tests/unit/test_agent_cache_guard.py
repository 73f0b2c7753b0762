"""The cache guard without resctrl. A model stands in for the caches."""

import os
import random
import time
from unittest import mock

import fixtures
import testtools

from nova_priority import domain
from nova_priority.agent import leftovers
from nova_priority.agent.cache import guard
from nova_priority.agent.cache import traffic
from nova_priority.agent.cpu import waterline
from nova_priority.host import canary
from nova_priority.host import daemons
from nova_priority.host import memory
from nova_priority.host import perf
from nova_priority.host import starting
from nova_priority.host import writer
from tests.unit import agent_base

ON = {'cache_guard': True, 'cache_guard_cpus': 0.05}
QUOTA = '<cputune><quota>80000</quota></cputune>'


class GuardTestCase(agent_base.TestCase):
    counters = 'This machine has none.'

    def begin(self, *floods, mode='v2'):
        """Make a low VM for each figure: how hard it presses on the caches."""
        self.make_host(mode)
        self.high = self.add_vm('high', 'high', '0')
        self.high.busy = 0.3
        self.lows = [self.add_low(f'low{n}', f) for n, f in enumerate(floods)]
        #: The pressure of all else, and the most that the canary can feel.
        self.background, self.ceiling = 0, 100
        self.noise = lambda: 1
        self.cpus, self.seen = set(range(8)), []
        for owner, name, fake in (
            (canary, 'slowdown', self._slowdown),
            (canary, 'staying_on', self._staying_on),
            (memory, 'resident', lambda pid: 0),
            (time, 'sleep', lambda seconds: None),
            (os, 'sched_getaffinity', lambda pid: self.cpus),
            (perf, 'obstacle', lambda: self.counters),
        ):
            self.useFixture(fixtures.MockPatchObject(owner, name, fake))

    def add_low(self, name, flood, **kwargs):
        vm = self.add_vm(name, **kwargs)
        vm.busy, vm.eager, vm.flood = 1, True, flood
        return vm

    def guard(self, seconds, **options):
        self.start(**{**ON, **options})
        self.run_for(seconds)

    def caps(self):
        return [vm.cap() for vm in self.lows]

    def offenders(self):
        (metric,) = (
            m for m in self.agent.collect() if m.name == 'cache_offender'
        )
        return [labels['domain'] for labels, _ in metric.samples]

    def _staying_on(self, cpu, real_time):
        self.perch = cpu
        return mock.MagicMock(**{'__exit__.return_value': False})

    def _slowdown(self, data, seconds):
        self.seen.append((self.cap(), self.caps()))
        pressure = self.background
        if (self.cap() or 1) > 0.01:
            free = (vm for vm in self.lows if (vm.cap() or 1) > 0.1)
            pressure += sum(vm.flood for vm in free)
        return (1 + min(pressure, self.ceiling)) * self.noise()


class CanaryTest(GuardTestCase):
    def test_off_by_default(self):
        self.begin(3)
        self.start()
        self.run_for(5)
        self.assertEqual(([], [None]), (self.seen, self.caps()))

    def test_two_offenders_among_innocent_vms_share_the_cap(self):
        self.begin(0, 6, 0.2, 2)
        self.guard(8, cache_guard_cpus=0.1)
        self.assertEqual([None, 0.05, None, 0.05], self.caps())
        self.assertEqual(['low1', 'low3'], self.offenders())
        (cap,) = self.report('cache_guard').caps
        self.assertEqual(('CPU of low1, low3', '0.1 CPUs'), cap[:2])
        self.assertEqual(1, self.metric('cache_guard_means', means='canary'))
        self.assertEqual((7, None), (self.perch, self.cap()))
        for _, caps in self.seen:
            self.assertIn(None, caps[::2])

    def test_offenders_that_hide_behind_each_other_are_found(self):
        self.begin(3, 0, 3, 3)
        self.ceiling = 3
        self.guard(14)
        self.assertEqual(['low0', 'low2', 'low3'], self.offenders())
        self.assertIsNone(self.lows[1].cap())

    def test_one_streaming_vcpu_is_found_and_stays_capped(self):
        self.begin(0, 0.4, 0.15)
        self.guard(14)
        for _ in range(30):
            self.run_for(5)
            self.assertEqual([None, 0.05, None], self.caps())
        self.assertEqual(['low1'], self.offenders())

    def test_a_small_slowdown_in_a_crowd_convicts_nobody(self):
        self.begin(0, 6)
        # The offender happens to pause whenever its neighbour is held.
        self.noise = lambda: 0.65 if self.caps() == [0.01, None] else 1
        self.guard(14)
        self.assertEqual(['low1'], self.offenders())

    def test_no_low_vm_is_blamed_for_an_ordinary_one(self):
        self.begin(0, 0)
        self.background = 5
        self.guard(30)
        self.assertEqual([], self.offenders())
        self.assertEqual([[None, None]] * 30, [c for _, c in self.seen][:30])

    def test_innocent_vms_are_held_for_one_trial_in_two_seconds(self):
        self.begin(0, 0)
        self.guard(60)
        trials = self.metric('cache_guard_trials_total')
        self.assertAlmostEqual(28, trials, delta=3)

    def test_noise_convicts_nobody(self):
        self.begin(0, 0, 3)
        source = random.Random(1)
        self.noise = lambda: source.lognormvariate(0, 0.3)
        self.guard(14)
        for _ in range(40):
            self.run_for(5)
            self.assertEqual([None, None], self.caps()[:2])
        self.assertEqual(['low2'], self.offenders())

    def test_work_in_step_with_the_agent_convicts_nobody(self):
        self.begin(0, 0)
        random.seed(1)
        phase, sleep = [0], lambda seconds: phase.append(seconds)

        def noise():
            # An ordinary VM floods for 25 ms, whenever a cycle begins.
            is_before = not (self.cap() or any(self.caps()))
            return 4 if is_before and phase[-1] < 0.025 else 1

        self.noise = noise
        with mock.patch.object(time, 'sleep', sleep):
            self.guard(60)
        self.assertEqual([], self.offenders())
        self.assertEqual([None, None], self.caps())

    def test_all_are_capped_and_none_is_named_if_none_stands_out(self):
        self.begin(*[0.2] * 8)
        self.guard(20, cache_guard_cpus=0.01)
        # An equal part would be too little for a guest.
        self.assertEqual([0.002] * 8, self.caps())
        self.assertEqual([], self.offenders())
        report = self.report('cache_guard')
        self.assertIn('all low VMs are capped', report.summary)
        self.assertEqual('0.016 CPUs', report.caps[0].value)
        for vm in self.lows:
            vm.flood = 0
        self.run_for(12)
        self.assertEqual([None] * 8, self.caps())

    def test_cap_is_lifted_while_the_high_vms_rest(self):
        self.begin(3)
        self.guard(5.2)
        self.high.busy = 0.02
        self.run_for(2.8)
        self.seen.clear()
        self.run_for(100)
        self.assertEqual(([None], []), (self.caps(), self.seen))
        self.assertEqual([], self.report('cache_guard').caps)
        self.high.busy = 0.3
        self.run_for(0.4)
        self.assertEqual([0.05], self.caps())

    def test_offender_that_mends_its_ways_is_freed(self):
        self.begin(3, 3)
        self.guard(8)
        self.lows[0].flood = 0
        self.run_for(66)
        self.assertEqual([None, 0.05], self.caps())

    def test_offender_with_a_job_is_spared_and_status_says_so(self):
        self.begin(3)
        self.guard(5.2)
        self.lows[0].set_job('migration out')
        self.run_for(0.8)
        self.assertEqual([None], self.caps())
        report = self.report('cache_guard')
        self.assertEqual('spared until a job ends: low0', report.summary)
        self.assertEqual([], report.caps)
        self.lows[0].set_job(None)
        self.run_for(2)
        self.assertEqual([0.05], self.caps())

    def assert_stays_free(self, vm, seconds):
        for _ in range(round(seconds / 0.4)):
            self.run_for(0.4)
            self.assertIsNone(vm.cap())

    def test_nobody_pays_for_an_offender_that_migrates(self):
        self.begin(3, 0)
        self.guard(8)
        self.lows[0].set_job('migration out')
        self.assert_stays_free(self.lows[1], 10)
        self.assertEqual(['low0'], self.offenders())

    def test_vm_with_a_job_does_not_keep_the_others_capped(self):
        self.begin(*[0.3] * 4)
        self.guard(0)
        for _ in range(100):
            self.run_for(0.2)
            if all(self.caps()):
                break
        self.assertNotIn(None, self.caps())
        self.lows[-1].set_job('migration out')
        for vm in self.lows:
            vm.flood = 0
        self.run_for(14)
        self.assertEqual([None] * 4, self.caps())

    def test_nobody_pays_for_a_vm_that_floods_as_it_arrives(self):
        self.begin(3, 0)
        self.lows[0].set_job('migration in')
        self.guard(0)
        self.assert_stays_free(self.lows[1], 10)
        self.lows[0].set_job(None)
        self.run_for(8)
        self.assertEqual([0.05, None], self.caps())

    def test_nobody_pays_for_an_offender_under_a_mild_cap(self):
        self.begin(3, 0)
        self.guard(5.2, cache_guard_cpus=0.5)
        self.assert_stays_free(self.lows[1], 10)
        self.assertEqual((['low0'], 0.5), (self.offenders(), self.caps()[0]))

    def test_offender_can_leave_without_relief(self):
        self.begin(3, 3)
        self.guard(8, relief_max_seconds=0)
        self.assertEqual([0.025] * 2, self.caps())
        self.lows[0].set_job('migration out')
        notice = domain.operation_notice('stop', time.time() + 60).replace(
            '<operation', f'<operation xmlns="{domain.NAMESPACE}"'
        )
        self.lows[1].add_xml(f'<metadata>{notice}</metadata>')
        self.lows[1].set_job(None)
        self.run_for(0.8)
        self.assertEqual([None] * 2, self.caps())

    def test_hold_leaves_room_for_a_start_that_began_in_the_trial(self):
        self.begin(0, mode='v1')

        def prepare():
            starting.mark('limited', self.host.root, 0.8)
            return 1

        self.noise = prepare
        self.guard(2, cpu_waterline=5)
        self.assertGreaterEqual(self.seen[1][0], 0.8)

    def test_suspicion_ends_with_the_last_low_vm(self):
        self.begin(*[0.2] * 8)
        self.guard(20)
        self.assertNotIn(None, self.caps())
        for vm in self.lows:
            vm.file.unlink()
        self.run_for(0.8)
        self.lows = [self.add_low('new', 0)]
        self.assert_stays_free(self.lows[0], 4)

    def test_canary_moves_when_the_agent_loses_its_cpu(self):
        self.begin(3)

        def staying_on(cpu, real_time):
            if cpu not in self.cpus:
                raise OSError('Invalid argument')
            return self._staying_on(cpu, real_time)

        with mock.patch.object(canary, 'staying_on', staying_on):
            self.guard(1)
            self.cpus = {6}
            self.run_for(10)
        self.assertEqual((6, [0.05]), (self.perch, self.caps()))

    def test_cap_that_the_kernel_does_not_offer_is_not_claimed(self):
        self.begin(0)
        self.cpus = {0, 1}
        (self.lows[0].threads / 'cpu.max').unlink()
        self.guard(1)
        for _ in range(5):
            self.run_for(0.4)
            report = self.report('cache_guard')
            self.assertEqual((False, []), (report.in_force, report.caps))
            self.assertIn('low0 has no', report.missing[-1].cause)

    def test_caps_end_when_the_agent_hangs_and_return_when_it_wakes(self):
        self.begin(3)
        self.guard(5.2)
        self.now += 5
        leftovers.end_leases(self.host.root)
        self.assertEqual([None], self.caps())
        self.run_for(0.8)
        self.assertEqual([0.05], self.caps())

    def test_caps_end_when_the_agent_dies(self):
        self.begin(3)
        self.guard(5.2)
        leftovers.end_leases(self.host.root, agent_has_died=True)
        self.assertEqual([None], self.caps())
        # No stored value may later overwrite what the operator sets now.
        self.host.put(self.lows[0].threads / 'cpu.max', '70000 100000')
        self.start()
        self.assertEqual([0.7], self.caps())

    def test_waterline_alone_outlasts_a_hang(self):
        self.begin(3)
        self.guard(5.2, cpu_waterline=50)
        self.high.busy = 0
        self.run_for(3)
        leftovers.end_leases(self.host.root)
        self.assertEqual(4, self.cap())

    def test_with_no_cpu_for_the_canary_all_are_capped(self):
        self.begin(0, 0)
        self.cpus = {0, 1}
        self.guard(1)
        self.assertEqual(([0.025] * 2, []), (self.caps(), self.seen))
        self.assertEqual(1, self.metric('cache_guard_means', means='none'))
        self.assertIn('no CPU', self.report('cache_guard').missing[0].cause)

    def split_the_cache(self):
        sysfs = self.host.root / 'sys/devices/system'
        for cpu in range(8):
            path = sysfs / f'cpu/cpu{cpu}/cache/index3'
            path.mkdir(parents=True)
            (path / 'shared_cpu_list').write_text('0-6' if cpu < 7 else '7')

    def test_all_are_capped_if_the_canary_is_in_another_cache(self):
        self.begin(0, 0)
        self.split_the_cache()
        self.cpus = {7}
        self.guard(1)
        self.assertEqual(([0.025] * 2, []), (self.caps(), self.seen))
        self.assertIn('resctrl', self.report('cache_guard').missing[0].fix)

    def test_canary_visits_each_cache(self):
        self.begin(0, 0)
        self.split_the_cache()
        self.guard(1)
        perches = set()
        for _ in range(6):
            self.run_for(1)
            perches.add(self.perch)
        self.assertEqual(({6, 7}, [None] * 2), (perches, self.caps()))

    def test_operator_can_have_all_capped_without_a_search(self):
        self.begin(0, 3)
        self.guard(8, cache_guard_caps_all=True)
        self.assertEqual(([0.025] * 2, []), (self.caps(), self.seen))
        report = self.report('cache_guard')
        self.assertIn('all low VMs are capped', report.summary)
        self.assertEqual(([], []), (self.offenders(), report.missing))
        self.high.busy = 0.02
        self.run_for(3)
        self.assertEqual([None] * 2, self.caps())

    def test_stays_out_beside_skylark(self):
        self.begin(3)
        with mock.patch.object(daemons, 'skylark_is_running', lambda _: True):
            self.guard(5.2)
        self.assertEqual([], self.seen)
        self.assertIn('Skylark', self.report('cache_guard').missing[0].cause)

    def test_refused_hold_is_reported_and_proves_nothing(self):
        self.begin(3)
        with self.refusing('cpu.max'):
            self.guard(5.2)
        self.assertFalse(self.report('cache_guard').in_force)
        self.assertEqual(0, self.metric('cache_guard_trials_total'))

    def test_hold_ends_although_the_canary_fails(self):
        self.begin(3)
        self.noise = lambda: 1 / (self.cap() is None)
        self.guard(1)
        self.assertIsNone(self.cap())
        self.assertIn('ZeroDivision', self.report('cache_guard').error)

    def test_hold_ends_although_the_agent_hangs_in_it(self):
        self.begin(0)
        caps = []

        def hang():
            if self.cap():
                leftovers.end_leases(self.host.root)
                caps.append(self.cap())
            return 1

        self.noise = hang
        self.guard(1)
        self.assertEqual([None], caps)

    def test_stands_down_where_resctrl_does_the_work(self):
        self.begin(3)
        self.start([guard.CacheGuard], **ON)
        self.run_for(5.2)
        self.assertEqual([0.05], self.caps())
        self.agent._context.cache_is_partitioned = True
        self.run_for(0.4)
        self.assertEqual([None], self.caps())
        self.assertIn('resctrl', self.report('cache_guard').summary)

    def test_waterline_comes_and_goes_beside_it(self):
        self.begin(3, 0)
        self.guard(5.2, cpu_waterline=50)
        self.assertEqual((4, [0.05, None]), (self.cap(), self.caps()))
        self.reload(**ON)
        self.run_for(0.4)
        self.assertEqual((None, [0.05, None]), (self.cap(), self.caps()))
        self.reload(cpu_waterline=50)
        self.run_for(0.4)
        self.assertEqual((4, [None, None]), (self.cap(), self.caps()))

    def test_no_write_breaks_the_rule_of_cgroup_v1(self):
        self.begin(3, 0, 3, mode='v1')
        self.lows.append(self.add_low('limited', 3, extra=QUOTA))
        own = self.lows[3].cpu / 'vcpu0/cpu.cfs_quota_us'
        self.host.put(own, 80000)
        put, source = writer.put, random.Random(1)

        def checked(path, value):
            put(path, value)
            for vm in self.lows:
                chain = [self.cap(), vm.cap()]
                if vm.name == 'limited' and int(own.read_text()) > 0:
                    chain.append(0.8)
                chain = list(filter(None, chain))
                if chain != sorted(chain, reverse=True):
                    broken.append((path, chain))

        broken = []
        with mock.patch.object(writer, 'put', checked):
            self.guard(0)
            for _ in range(25):
                self.high.busy = source.choice([0, 0.3, 0.3])
                self.reload(
                    cache_guard=source.random() < 0.9,
                    cache_guard_cpus=source.choice([0.01, 0.05, 1, 6]),
                    cpu_waterline=source.choice(['', 0, 5, 50]),
                )
                self.run_for(4)
            self.assertTrue(self.agent.release())
        self.assertEqual([], broken)
        self.assertEqual(80000, int(own.read_text()))
        self.assertEqual([None] * 5, [self.cap(), *self.caps()])
        for vm in self.lows:
            period = (vm.cpu / 'cpu.cfs_period_us').read_text()
            self.assertEqual(100000, int(period))

    def test_cap_may_move_as_relief_begins_and_ends_on_cgroup_v1(self):
        self.begin(0, 0, mode='v1')
        self.start([waterline.Waterline], cpu_waterline=5)
        put, states = writer.put, []

        def noted(path, value):
            put(path, value)
            states.append((self.cap(), self.lows[1].cap()))

        with mock.patch.object(writer, 'put', noted):
            for mark, relieved in ((50, {self.lows[0].pid}), (5, ())):
                self.agent._context.quota.relieved = frozenset(relieved)
                self.reload(cpu_waterline=mark)
                self.run_for(0.4)
        self.assertIn((None, 4), states)
        self.assertEqual((0.4, None), states[-1])
        self.assertEqual([], [s for s in states if all(s) and s[0] < s[1]])

    def test_each_vcpu_of_a_large_offender_keeps_a_little(self):
        self.begin()
        self.lows.append(self.add_low('large', 3, vcpus=20))
        self.guard(5.2, cache_guard_cpus=0.01)
        self.assertEqual([0.04], self.caps())


class EvictionTest(GuardTestCase):
    def candidates(self, *floods):
        self.begin(*floods)
        self.host.put('proc/meminfo', 'MemTotal: 9 kB\nMemAvailable: 9 kB')
        self.guard(0, eviction=True, eviction_after_seconds=12)
        for _ in range(80):
            for vm in self.lows:
                vm.busy = vm.cap() or 1
                # Newer kernels count no wait under a quota.
                vm.wait = 0 if vm.flood > 1 else vm.wait
            self.run_for(0.4)
        (metric,) = (
            m for m in self.agent.collect() if m.name == 'eviction_candidate'
        )
        return [labels['domain'] for labels, _ in metric.samples]

    def test_confirmed_offender_is_named(self):
        self.assertEqual(['low1'], self.candidates(0, 3))

    def test_vms_that_are_capped_without_proof_are_not(self):
        self.assertEqual([], self.candidates(*[0.2] * 5))
        self.assertNotIn(None, self.caps())


class CountersTest(GuardTestCase):
    """This machine has no counters, so these count what the model says."""

    counters = None

    def begin(self, *floods):
        super().begin(*floods)
        self.open = set()
        self.useFixture(fixtures.MockPatchObject(perf, 'Counter', self.count))

    def count(self, tid):
        vm, self.open = self.vms[tid // 100 * 100], self.open | {tid}
        state = {'run': vm.run, 'misses': 0}

        def read():
            state['misses'] += (vm.run - state['run']) * vm.flood * 1e9 / 64
            state['run'] = vm.run
            vm.busy = (vm.cap() or 1) if vm.eager else 0.001
            return state['misses']

        return mock.Mock(read=read, close=lambda: self.open.remove(tid))

    def test_offenders_stay_capped_until_they_stop(self):
        self.begin(5, 0.3, 5)
        self.guard(30)
        self.assertEqual(([0.025, None, 0.025], []), (self.caps(), self.seen))
        self.assertEqual(1, self.metric('cache_guard_means', means='counters'))
        self.lows[0].flood = 0.3
        self.run_for(5)
        self.assertEqual([None, None, 0.05], self.caps())

    def test_offender_that_falls_idle_is_cleared(self):
        # An idle guest finds the caches cold whenever it wakes.
        self.begin(5)
        self.guard(6)
        self.assertEqual([0.05], self.caps())
        self.lows[0].eager = False
        self.run_for(6)
        self.assertEqual(([], [None]), (self.offenders(), self.caps()))

    def test_operator_sets_the_limit(self):
        self.begin(5, 0.3)
        self.guard(6, cache_guard_traffic=200)
        self.assertEqual(['low0', 'low1'], self.offenders())

    def test_counters_are_closed(self):
        self.begin(5, 0)
        self.guard(6)
        del self.vms[self.lows[0].pid]
        self.lows[0].file.unlink()
        self.run_for(1.6)
        self.assertEqual(
            ({self.lows[1].pid + 1}, []), (self.open, self.offenders())
        )
        self.agent.release()
        self.assertEqual(set(), self.open)

    def test_a_burst_is_no_offence(self):
        verdict = traffic.Verdict()
        for fetched in (9, 9, 0, 9, 9, 0):
            verdict = traffic.judge(verdict, traffic.Traffic(fetched, 1), 1)
            self.assertFalse(verdict.is_offender)


class RealCanaryTest(testtools.TestCase):
    def test_thread_is_left_as_it_was(self):
        before = os.sched_getaffinity(0), os.sched_getscheduler(0)
        cpu = min(before[0])
        with canary.staying_on(cpu, real_time=True):
            self.assertEqual({cpu}, os.sched_getaffinity(0))
            self.assertGreater(canary.slowdown(b'.' * 65536, 0), 0)
        after = os.sched_getaffinity(0), os.sched_getscheduler(0)
        self.assertEqual(before, after)
