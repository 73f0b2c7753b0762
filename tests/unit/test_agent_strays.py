"""Kernel threads on a /proc of plain files. tests/nested has real ones."""

import errno
import itertools
import os
import shutil
from unittest import mock

import testtools

from nova_priority import conf
from nova_priority.agent import core
from nova_priority.agent import resource
from nova_priority.agent.cpu import starvation
from nova_priority.agent.cpu import strays as agent_strays
from nova_priority.agent.readings import snapshot
from nova_priority.checks import base
from nova_priority.checks import guests
from nova_priority.host import procfs
from nova_priority.host import strays
from nova_priority.host import writer
from tests.unit import agent_base

APART = '<cputune><emulatorpin cpuset="6-7"/></cputune>'
QEMU_START = 1000


class ProcessTest(testtools.TestCase):
    def test_reads_this_process_on_the_real_kernel(self):
        found = procfs.process('/proc/self')
        self.assertEqual((os.getpid(), False), (found.pid, found.is_kernel))
        self.assertGreaterEqual(found.start, procfs.process('/proc/1').start)


class StraysTestCase(agent_base.TestCase):
    HOST = {}

    def setUp(self):
        super().setUp()
        self.make_host(**self.HOST)
        self.mounts = self.host.partitions().mounts
        self.thread_ids = itertools.count(100)
        #: By thread: its cgroup in each hierarchy.
        self.places = {}
        self._put = writer.put
        self.patch(writer, 'put', self._move)

    def add_vm(self, name, vm_class='low', **kwargs):
        vm = super().add_vm(name, vm_class, **kwargs)
        self.add_process(vm.pid, 'qemu', kernel=False, start=QEMU_START)
        return vm

    def add_thread(self, name, kernel=True, start=QEMU_START + 1, pid=None):
        pid = pid or next(self.thread_ids)
        self.add_process(pid, name, kernel, start)
        self.places[pid] = dict.fromkeys(self.mounts.controllers.values(), '/')
        self._show(pid)
        return pid

    def end(self, pid):
        shutil.rmtree(self.host.root / f'proc/{pid}')

    def _move(self, path, value):
        if path.name != 'cgroup.procs':
            return self._put(path, value)
        places = self.places[int(value)]
        (top,) = (each for each in places if each.path in path.parents)
        places[top] = str(path.parent)[len(str(top.path)) :] or '/'
        return self._show(int(value))

    def _show(self, pid):
        lines = (
            f'1:{top.path.name if top.version == 1 else ""}:{place}'
            for top, place in self.places[pid].items()
        )
        self.host.put(f'proc/{pid}/cgroup', '\n'.join(lines))

    def where(self, pid):
        return {
            self.places[pid][self.mounts.require(name)]
            for name in ('cpu', 'cpuset')
        }

    def emulator(self, vm):
        top = self.mounts.require('cpu').path
        return {f'/{vm.threads.relative_to(top)}/emulator'}

    def start(self):
        super().start([agent_strays.Strays])

    def take(self):
        self.conf = conf.load([self.write_conf()])
        return snapshot.Watcher(self.conf, self.host.root).take()

    def check(self):
        host = self.take()
        site = base.CheckContext(self.conf, self.host.root)
        (found,) = guests.placement(site, host)
        return found


class LayoutTest(StraysTestCase):
    def test_each_kind_is_brought_in_and_stays(self):
        vm = self.add_vm('low')
        threads = [
            self.add_thread(f'kvm-pit/{vm.pid}'),
            self.add_thread(f'vhost-{vm.pid}'),
            self.add_thread(f'vhost-{vm.pid + 1}'),
            self.add_thread(f'kvm-nx-lpage-recovery-{vm.pid}'),
        ]
        self.assertEqual('failure', self.check().result)
        self.assertIn(f'kvm-pit/{vm.pid} (process 100)', self.check().details)

        self.start()
        self.run_for(1)
        self.assertEqual(0, self.metric('stray_threads'))
        self.assertEqual(
            4, self.metric('stray_threads_moved_total', priority='low')
        )
        self.assertEqual(
            'kernel threads: 4 brought to their VMs, 0 outside',
            self.report('strays').summary,
        )
        self.agent.release()
        for thread in threads:
            self.assertEqual(self.emulator(vm), self.where(thread))
        self.assertEqual('success', self.check().result)

    def test_thread_that_outlives_its_vm_leaves_the_cgroup(self):
        vm = self.add_vm('low')
        timer = self.add_thread(f'kvm-pit/{vm.pid}')
        self.start()
        self.assertEqual(self.emulator(vm), self.where(timer))
        self.end(vm.pid)
        vm.file.unlink()
        self.run_for(1)
        self.assertEqual({'/'}, self.where(timer))


class SystemdLayoutTest(LayoutTest):
    HOST = {'systemd_version': 252}


class V1LayoutTest(LayoutTest):
    HOST = {'mode': 'v1'}


class HybridLayoutTest(LayoutTest):
    HOST = {'mode': 'hybrid', 'systemd_version': 252}


class StraysTest(StraysTestCase):
    def assert_left(self, *threads):
        self.start()
        for thread in threads:
            self.assertEqual({'/'}, self.where(thread))
        self.assertEqual(0, self.metric('stray_threads'))
        self.assertEqual('success', self.check().result)

    def test_a_name_alone_proves_nothing(self):
        pid = self.add_vm('low').pid
        self.assert_left(
            self.add_thread(f'kvm-pit/{pid}', kernel=False),
            self.add_thread(f'vhost-{pid}', kernel=False),
            self.add_thread(') S 2 0 0 0 -1 2097152\n', kernel=False),
            self.add_thread(f'vhost-{pid}', start=QEMU_START - 1),
            self.add_thread(f'vhost-{pid}0'),
            self.add_thread(f'kvm-pit/{pid + 1}'),
            self.add_thread('kvm-nx-lpage-re'),
        )

    def test_vm_without_kvm_has_no_timer(self):
        vm = self.add_vm('low')
        vm.file.write_text(vm.file.read_text().replace('"kvm"', '"qemu"'))
        self.assert_left(self.add_thread(f'kvm-pit/{vm.pid}'))

    def test_ordinary_vm_and_high_vm_with_no_emulator_cpus_are_left(self):
        vms = self.add_vm('a', None, cpuset='6-7'), self.add_high('b')
        self.assert_left(*(self.add_thread(f'kvm-pit/{v.pid}') for v in vms))

    def add_high(self, name, extra=''):
        return self.add_vm(name, 'high', cpuset='0', extra=extra)

    def test_high_vm_with_emulator_cpus_takes_its_strays(self):
        vm = self.add_high('high', APART)
        vhost = self.add_thread(f'vhost-{vm.pid}')
        self.assertEqual('warning', self.check().result)
        self.start()
        self.assertEqual(self.emulator(vm), self.where(vhost))

    def test_high_vm_without_a_cpuset_is_left(self):
        vm = self.add_high('high', APART)
        (vm.threads / 'emulator/cpuset.cpus').unlink()
        self.assert_left(self.add_thread(f'vhost-{vm.pid}'))

    def test_id_that_is_reused_before_the_move(self):
        vm = self.add_vm('low')
        timer = self.add_thread(f'kvm-pit/{vm.pid}')
        root = self.host.root
        (stray,) = strays.find(self.take().low[0], self.mounts, root)
        self.add_thread('sshd', kernel=False, start=2000, pid=timer)
        strays.bring_in(stray, self.mounts, root, writer.Writer(strict=True))
        self.assertEqual({'/'}, self.where(timer))

    def test_two_timers_of_one_name_are_reported_and_not_moved(self):
        vm = self.add_vm('low')
        timers = [self.add_thread(f'kvm-pit/{vm.pid}') for _ in range(2)]
        self.start()
        self.assertEqual([{'/'}, {'/'}], [*map(self.where, timers)])
        self.assertEqual(1, self.metric('feature_missing'))
        self.assertEqual('unknown', self.check().result)

        self.end(timers[0])
        self.run_for(61)
        self.assertEqual(self.emulator(vm), self.where(timers[1]))
        self.assert_left(self.add_thread(f'kvm-pit/{vm.pid}'))

    def test_hot_plug_is_seen_at_once_and_drift_within_a_minute(self):
        vm = self.add_vm('low')
        self.start()
        vhost = self.add_thread(f'vhost-{vm.pid}')
        vm.set_job(None)
        self.run_for(1)
        self.assertEqual(self.emulator(vm), self.where(vhost))

        self._move(self.host.top / 'cgroup.procs', vhost)
        with mock.patch.object(procfs, 'process') as process:
            self.run_for(50)
        self.assertEqual([], process.mock_calls)
        self.run_for(11)
        self.assertEqual(self.emulator(vm), self.where(vhost))

    def test_refusal_is_reported_and_holds_no_other_thread_up(self):
        vm = self.add_vm('low')
        threads = [self.add_thread(f'vhost-{vm.pid}') for _ in range(12)]

        def put(path, value):
            if int(value) != threads[-1]:
                raise OSError(errno.EPERM, 'Operation not permitted')
            self._move(path, value)

        with mock.patch.object(writer, 'put', put):
            self.start()
            self.assertEqual(12, self.metric('stray_threads'))
            self.run_for(5)
        self.assertEqual(11, self.metric('stray_threads', priority='low'))
        self.assertEqual(1, self.metric('stray_threads_moved_total'))
        report = self.report('strays')
        self.assertEqual((False, 11), (report.in_force, report.errors))
        self.assertIn('Operation not permitted', report.missing[0].cause)

        self.run_for(60)
        self.assertEqual(0, self.metric('stray_threads'))
        self.assertTrue(self.report('strays').in_force)

    def test_unreadable_state_file_sends_no_thread_back(self):
        vm = self.add_vm('low')
        timer = self.add_thread(f'kvm-pit/{vm.pid}')
        self.start()
        vm.file.write_text('<')
        self.run_for(12)
        self.assertEqual(0, self.metric('vms'))
        self.assertEqual(self.emulator(vm), self.where(timer))

    def test_pid_namespace_is_no_success(self):
        self.add_vm('low')
        self.add_process(2, 'sh', kernel=False)
        self.start()
        self.assertEqual([agent_strays.HIDDEN], self.report('strays').missing)
        self.assertNotIn(
            'stray_threads', [each.name for each in self.agent.collect()]
        )
        self.assertEqual('unknown', self.check().result)

    def test_dry_run_moves_nothing(self):
        vm = self.add_vm('low')
        timer = self.add_thread(f'kvm-pit/{vm.pid}')
        changes = []
        context = resource.Context(
            self.host.root,
            lambda: writer.Writer(dry_run=True, report=changes.append),
        )
        options = conf.load([self.write_conf()])
        core.Agent(options, context, [agent_strays.Strays]).cycle()
        self.assertEqual(['it works for low'], [c.reason for c in changes])
        self.assertEqual('warning', self.check().result)
        self.assertEqual({'/'}, self.where(timer))

    def test_time_of_vhost_threads_counts_and_never_falls(self):
        vm = self.add_vm('low')
        vhost = self.add_thread(f'vhost-{vm.pid}')
        used = {vm.pid: 5, vhost: 2}
        self.patch(procfs, 'cpu_seconds', used.get)
        self.start()
        self.assertEqual(7, self.metric('vm_cpu_seconds_total'))

        self.end(vhost)
        used[vm.pid] += 1
        vm.set_job(None)
        self.run_for(1)
        self.assertEqual(8, self.metric('vm_cpu_seconds_total'))
        self.assertEqual(1, self.metric('cpu_lent_seconds_total'))

    def test_vm_that_waits_for_its_starved_timer_is_starved(self):
        vm = self.add_vm('low')
        timer = self.add_thread(f'kvm-pit/{vm.pid}')
        vm.set_job(None, state='shutdown')
        self.patch(procfs, 'is_runnable', lambda pid, tid: tid == timer)
        detector, vms = starvation.Detector(), self.take().low
        detector.find(vms, 0)
        self.assertTrue(detector.find(vms, 0.2)[0].starved)
