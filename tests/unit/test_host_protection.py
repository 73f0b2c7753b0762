import itertools
import json
import os
import stat
import time

import fixtures
import testtools

from nova_priority import weights
from nova_priority.host import daemons
from nova_priority.host import enforcers
from nova_priority.host import lease
from nova_priority.host import partitions
from nova_priority.host import protection
from nova_priority.host import systemd
from nova_priority.host import writer
from tests.unit import fake_host

LOW = 'low_prio_machine.partition'
HIGH = 'high_prio_machine.partition'
RAISED = weights.Setting(400)


class TestCase(testtools.TestCase):
    def _host(self, *args, **kwargs):
        self.host = self.useFixture(fake_host.FakeHost(*args, **kwargs))
        return self.host

    def _apply(self, starting=True, **kwargs):
        strict = writer.Writer(strict=True)
        protection.apply(self.host.partitions(), strict, starting, **kwargs)
        return strict.changes

    def _settings(self):
        found = self.host.partitions()
        return [protection.read(found, name) for name in partitions.CLASSES]


class ApplyTest(TestCase):
    def test_every_kind_of_host_gets_the_best_it_has(self):
        for mode, version, has_idle in itertools.product(
            ['v1', 'v2', 'hybrid'], [None, 239, 252], [True, False]
        ):
            case = f'{mode}, systemd {version}, cpu.idle {has_idle}'
            with fake_host.FakeHost(mode, 14, has_idle, version) as self.host:
                self.assertEqual(
                    'none', protection.mechanism(self.host.partitions()), case
                )
                self._apply()
                self.assertEqual(
                    [(1, has_idle), RAISED, RAISED], self._settings(), case
                )
                self.assertEqual(
                    'idle' if has_idle else 'weight',
                    protection.mechanism(self.host.partitions()),
                    case,
                )
                self.assertEqual(0, self._apply(), case)

    def test_v1_values(self):
        host = self._host('v1', has_idle=False)
        self._apply()
        self.assertEqual('2', host.get(f'cpu,cpuacct/{LOW}/cpu.shares'))
        self.assertEqual('4096', host.get(f'cpu,cpuacct/{HIGH}/cpu.shares'))

    def test_partition_is_under_each_controller_that_libvirt_uses(self):
        host = self._host('hybrid')
        # One controller at several mount points.
        host.mount('net_cls,net_prio', 'net_cls,net_prio')
        host.mount('elsewhere', 'net_cls,net_prio', subtree='/container')
        self._apply()
        self.assertEqual(
            ['blkio', 'cpu,cpuacct', 'cpuset', 'net_cls,net_prio', 'unified'],
            sorted(path.parent.name for path in host.top.glob(f'*/{LOW}')),
        )
        self.assertEqual('0-13', host.get(f'cpuset/{LOW}/cpuset.cpus'))
        self.assertEqual('0', host.get(f'cpuset/{LOW}/cpuset.mems'))

    def test_only_our_cpusets_are_widened(self):
        host = self._host('v1')
        self._apply()
        for name in (HIGH, 'machine'):
            host.put(f'sys/fs/cgroup/cpuset/{name}/cpuset.cpus', '12-13')
        self._apply()
        self.assertEqual('0-13', host.get(f'cpuset/{HIGH}/cpuset.cpus'))
        self.assertEqual('12-13', host.get('cpuset/machine/cpuset.cpus'))

    def test_v2_hands_the_controllers_down(self):
        host = self._host('v2')
        self._apply()
        self.assertEqual(
            'cpu cpuset io memory', host.get('cgroup.subtree_control')
        )

    def test_slices_are_set_through_systemd(self):
        host = self._host('v2', systemd_version=252)
        self._apply()
        self.assertEqual(
            [
                'start low_prio_machine.slice high_prio_machine.slice '
                'machine.slice',
                'set-property --runtime low_prio_machine.slice CPUWeight=idle',
                'set-property --runtime high_prio_machine.slice CPUWeight=400',
                'set-property --runtime machine.slice CPUWeight=400',
            ],
            host.systemctl_calls,
        )

    def test_v1_slice_is_not_changed_under_a_starting_vm(self):
        host = self._host('v1', systemd_version=252)
        self._apply()
        scope = 'machine.slice/machine-qemu-1.scope'
        (host.top / 'systemd' / scope).mkdir(parents=True)
        del host.systemctl_calls[:]
        calls_so_far = []

        def finish_start(seconds):
            calls_so_far.append(len(host.systemctl_calls))
            (host.top / 'cpu' / scope / 'libvirt/emulator').mkdir(parents=True)

        self.patch(time, 'sleep', finish_start)
        for unit in ('high_prio_machine.slice', 'machine.slice'):
            systemd.set_cpu_weight(unit, RAISED)
        self.assertEqual([1], calls_so_far)
        self.assertEqual(2, len(host.systemctl_calls))

    def test_v1_slice_does_not_wait_for_ever_for_a_vm(self):
        host = self._host('v1', systemd_version=252)
        self._apply()
        scope = host.top / 'systemd/machine.slice/machine-qemu-1.scope'
        scope.mkdir(parents=True)
        self.patch(systemd, '_START_SECONDS', 0.01)
        systemd.set_cpu_weight('machine.slice', weights.Setting(7))
        self.assertIn('CPUWeight=7', host.systemctl_calls[-1])

    def test_ordinary_vms_are_stock_until_a_priority_vm_runs(self):
        host = self._host('v2')
        host.add_vm('machine')
        self._apply(starting=False)
        self.assertEqual('100', host.get('machine/cpu.weight'))
        host.add_vm(HIGH)
        self._apply(starting=False)
        self.assertEqual('400', host.get('machine/cpu.weight'))

    def test_systemd_is_not_asked_until_a_priority_vm_runs(self):
        host = self._host('v2', systemd_version=252)
        host.add_vm('machine.slice')
        self._apply(starting=False)
        self.assertEqual([], host.systemctl_calls)

    def test_forced_fallback_leaves_the_idle_class(self):
        self._host('v1')
        self._apply()
        self._apply(use_idle=False)
        self.assertEqual(weights.Setting(1), self._settings()[0])

    def test_lease_is_honoured_while_it_lasts(self):
        host = self._host('v2')
        lease.grant(60, 'a migration', host.root)
        self._apply()
        default = weights.Setting(100)
        self.assertEqual([default, RAISED, default], self._settings())
        lease.revoke(host.root)
        self._apply()
        self.assertEqual([weights.IDLE, RAISED, RAISED], self._settings())

    def test_weights_are_left_to_a_running_skylark(self):
        host = self._host('v1', systemd_version=243)
        lock = host.hold_lock('run/skylarkd.pid')
        self._apply()
        self.assertEqual([(100, False)] * 3, self._settings())
        host.put(
            'sys/fs/cgroup/cpu,cpuacct/low_prio_machine.slice/cpu.qos_level',
            '-1',
        )
        self.assertEqual('qos_level', protection.mechanism(host.partitions()))

        # Its pid file outlives a crash.
        lock.close()
        self._apply()
        self.assertEqual(RAISED, self._settings()[1])

    def test_missing_cpu_controller_is_reported_once(self):
        host = self._host('v1', v1=['cpuset'])
        log = self.useFixture(fixtures.FakeLogger())
        lenient = writer.Writer()
        for _ in range(3):
            protection.apply(host.partitions(), lenient, starting=True)
        self.assertEqual(1, log.output.count('the controller cpu.'))
        self.assertEqual('0-13', host.get(f'cpuset/{LOW}/cpuset.cpus'))
        self.assertEqual('none', protection.mechanism(host.partitions()))


class RestoreTest(TestCase):
    def _disturb(self):
        """Leave what an agent does that is killed at the worst moment."""
        self._apply()
        found = self.host.partitions()
        for vm_class, weight in zip(partitions.CLASSES, (50, 9000, 100)):
            setting = weights.Setting(weight)
            protection.write(
                found, vm_class, setting, writer.Writer(), '', lasting=False
            )
        for name in (lease.PATH, lease.RAISED_PATH):
            lease.grant(60, 'a test', self.host.root, name)
        return found

    def test_ends_the_leases_and_puts_the_weights_back(self):
        host = self._host('v1')
        self.assertTrue(protection.restore(self._disturb(), writer.Writer()))
        self.assertEqual([weights.IDLE, RAISED, RAISED], self._settings())
        self.assertIsNone(lease.read(host.root))
        self.assertIsNone(lease.read(host.root, lease.RAISED_PATH))

    def test_does_not_wait_for_systemd(self):
        self._host('v2', systemd_version=252)
        found = self._disturb()
        at_each_call = []

        def time_out(command):
            at_each_call.append(self._settings())
            raise writer.HostError('timed out')

        self.patch(writer, 'run', time_out)
        self.useFixture(fixtures.FakeLogger())
        self.assertTrue(protection.restore(found, writer.Writer()))
        self.assertEqual([[weights.IDLE, RAISED, RAISED]], at_each_call)

    def test_leaves_a_stock_host_alone(self):
        host = self._host('v2', systemd_version=252)
        host.add_vm('machine.slice')
        protection.restore(host.partitions(), writer.Writer(strict=True))
        self.assertEqual('100', host.get('machine.slice/cpu.weight'))
        self.assertEqual([], host.systemctl_calls)


class LayoutTest(TestCase):
    def test_systemd_without_machined_gets_directories(self):
        host = self._host(systemd_version=252)
        self.assertTrue(host.partitions().slices)
        next(host.root.glob('usr/share/dbus-1/*/*')).unlink()
        self.assertFalse(host.partitions().slices)

    def test_systemctl_that_skips_its_commands_is_a_failure(self):
        host = self._host(systemd_version=252)
        protection.apply(host.partitions(), writer.Writer(), starting=True)
        systemd.version.cache_clear()
        self.patch(writer, 'run', lambda command: '')
        error = self.assertRaises(
            writer.HostError, systemd.set_properties, 'a.slice', CPUWeight=1
        )
        self.assertIn('skips its commands', str(error))

    def test_bus_knows_better_than_our_files_and_is_asked_once(self):
        host = self._host(systemd_version=252)
        path = host.root / 'run/dbus/system_bus_socket'
        path.unlink()
        os.mknod(str(path), stat.S_IFSOCK)
        run = self.useFixture(fixtures.MockPatchObject(writer, 'run')).mock
        run.return_value = 'as 1 "org.freedesktop.systemd1"\n'
        for _ in range(2):
            self.assertFalse(host.partitions().slices)
        self.assertEqual(1, run.call_count)

    def test_running_vms_overrule_the_guess(self):
        with fake_host.FakeHost(systemd_version=252) as host:
            host.add_vm('machine')
            self.assertEqual(LOW, host.partitions().name('low'))
        with fake_host.FakeHost() as host:
            host.add_vm('machine.slice')
            self.assertEqual('machine.slice', host.partitions().name(None))


class LeaseTest(TestCase):
    def test_expires(self):
        root = self._host().root
        self.assertIsNone(lease.read(root))
        lease.grant(30, 'a start', root)
        self.assertEqual('a start', lease.read(root).reason)
        later = time.monotonic() + 31
        self.patch(time, 'monotonic', lambda: later)
        self.assertIsNone(lease.read(root))

    def test_what_cannot_be_understood_is_void(self):
        host = self._host()
        good = {'format': 1, 'expires': time.monotonic() + 300, 'reason': ''}
        host.put(lease.PATH, json.dumps(good))
        self.assertIsNotNone(lease.read(host.root))
        for stored in [
            [],
            {},
            {**good, 'format': 2},
            {**good, 'expires': 'soon'},
            {**good, 'expires': float('inf')},
            {**good, 'expires': float('nan')},
        ]:
            host.put(lease.PATH, json.dumps(stored))
            self.assertIsNone(lease.read(host.root), stored)
        host.put(lease.PATH, '{"form')
        self.assertIsNone(lease.read(host.root))

    def test_endless_lease_is_refused(self):
        self.assertRaises(ValueError, lease.grant, 601, '', self._host().root)


class EnforcersTest(TestCase):
    def test_each_enforcer_is_named(self):
        host = self._host(systemd_version=252)
        self.assertEqual([], enforcers.find(host.root))
        host.put('etc/systemd/system/low_prio_machine.slice')
        host.put('etc/libvirt/hooks/qemu.d/nova-priority').chmod(0o755)
        host.hold_lock(daemons.AGENT_LOCK)
        self._apply()
        host.hold_lock('run/skylarkd.pid')
        self.assertEqual(
            [
                enforcers.SLICE_UNITS,
                enforcers.HOOK,
                enforcers.AGENT,
                enforcers.SKYLARK,
                enforcers.PARTITION,
            ],
            enforcers.find(host.root),
        )

    def test_what_cannot_act_does_not_count(self):
        host = self._host()
        host.put('etc/systemd/system/low_prio_machine.slice')
        host.put('etc/libvirt/hooks/qemu.d/nova-priority').chmod(0o644)
        host.put('etc/libvirt/hooks/qemu', 'echo').chmod(0o755)
        host.put(daemons.AGENT_LOCK)
        self.assertEqual([], enforcers.find(host.root))

    def test_operators_own_hook_may_call_ours(self):
        host = self._host()
        host.put('etc/libvirt/hooks/qemu', 'nova-priority-hook').chmod(0o755)
        self.assertEqual([enforcers.HOOK], enforcers.find(host.root))

    def test_probe_that_fails_costs_only_itself(self):
        host = self._host()
        host.hold_lock(daemons.AGENT_LOCK)
        (host.root / 'proc/self/mountinfo').unlink()
        self.assertEqual([enforcers.AGENT], enforcers.find(host.root))
