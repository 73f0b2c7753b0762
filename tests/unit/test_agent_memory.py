"""The memory resources on plain files. tests/nested has a real kernel."""

import errno
import shutil
import threading
from unittest import mock

import fixtures

from nova_priority import conf
from nova_priority.agent import core
from nova_priority.agent import resource
from nova_priority.agent.memory import oom
from nova_priority.agent.memory import protection
from nova_priority.agent.memory import reclaim
from nova_priority.hook import started
from nova_priority.host import writer
from tests.unit import agent_base

MIB = 1 << 20


class MemoryTestCase(agent_base.TestCase):
    def dry_run(self, kind, **options):
        changes = []
        core.Agent(
            conf.load([self.write_conf(**options)]),
            resource.Context(
                self.host.root,
                lambda: writer.Writer(dry_run=True, report=changes.append),
            ),
            [kind],
        ).cycle()
        return [change.new for change in changes]


class OOMOrderTest(MemoryTestCase):
    def setUp(self):
        super().setUp()
        self.make_host()
        self.files = [
            self.host.put(f'proc/{vm.pid}/oom_score_adj', 0)
            for vm in (
                self.add_vm(str(name), name) for name in ('low', 'high', None)
            )
        ]

    def scores(self):
        return [int(file.read_text()) for file in self.files]

    def test_low_vms_alone_and_also_after_a_release(self):
        self.assertEqual(['1000'], self.dry_run(oom.OOMOrder))
        self.assertEqual([0, 0, 0], self.scores())
        self.start([oom.OOMOrder])
        self.assertEqual([1000, 0, 0], self.scores())

        self.files[0].write_text('0')
        self.run_for(62)
        self.assertEqual(1, self.report('oom_order').repairs)
        self.assertEqual(1, self.metric('memory_oom_first_vms'))
        self.agent.release()
        self.assertEqual([1000, 0, 0], self.scores())

    def test_refused_score_is_not_reported(self):
        with self.refusing('oom_score_adj'):
            self.start([oom.OOMOrder])
            self.run_for(3)
            self.assertFalse(self.report('oom_order').in_force)
            self.assertEqual(0, self.metric('memory_oom_first_vms'))
        self.run_for(1)
        self.assertTrue(self.report('oom_order').in_force)

    def test_stranger_with_the_id_of_a_dead_vm_is_left_alone(self):
        self.vms[min(self.vms)].cgroup = 'system.slice/sshd.service'
        self.start([oom.OOMOrder])
        self.assertEqual([0, 0, 0], self.scores())

    def test_hook(self):
        partitions = ('/low_prio_machine', '/high_prio_machine', '/machine')
        for pid, partition in zip(sorted(self.vms), partitions):
            self.host.put('run/libvirt/qemu/vm.pid', pid)
            xml = (
                '<domain><title>/low_prio_machine</title><resource>'
                f'<partition>{partition}</partition></resource></domain>'
            )
            started.started('vm', xml.encode(), self.host.root)
        self.assertEqual([1000, 0, 0], self.scores())


class ProtectionTest(MemoryTestCase):
    KINDS = [protection.MemoryProtection]

    def make_host(self, mode='v2', handed_down=True, **kwargs):
        super().make_host(mode, **kwargs)
        table = self.host.root / 'proc/self/mountinfo'
        if handed_down:
            table.write_text(
                table.read_text().replace(
                    'cgroup2 rw', 'cgroup2 rw,memory_recursiveprot'
                )
            )
        name = self.host.partitions().name('high')
        self.file = self.host.put(self.host.top / name / 'memory.low', 0)

    def add_high(self, name, kib, more=''):
        extra = f'<memory unit="KiB">{kib}</memory>{more}'
        return self.add_vm(name, 'high', extra=extra)

    def protected(self):
        return int(self.file.read_text()) / MIB

    def test_follows_the_high_vms_and_is_undone_after_a_kill(self):
        self.make_host()
        self.add_vm('low', extra='<memory>999999</memory>')
        first = self.add_high('first', 1024 * 1024 - 4)
        self.assertEqual([str(1280 * MIB)], self.dry_run(*self.KINDS))
        self.assertEqual(0, self.protected())
        self.start(self.KINDS)
        self.assertEqual(1280 * MIB, self.metric('memory_protected_bytes'))

        huge = '<memoryBacking><hugepages/></memoryBacking>'
        self.add_high('huge', 1 << 30, huge)
        self.run_for(2)
        self.assertEqual(1536, self.protected())
        first.file.unlink()
        self.run_for(2)
        self.assertEqual(256, self.protected())

        self.start(self.KINDS, memory_protection=False)
        self.assertEqual(0, self.protected())

    def test_operators_value_comes_back_without_the_undo_file(self):
        self.make_host()
        self.add_high('high', 0)
        self.file.write_text(str(7 * MIB))
        undo = self.host.root / 'run/nova-priority/undo/memory_protection.json'
        for damage in (
            undo.unlink,
            lambda: undo.write_text('{"form'),
            lambda: undo.write_text('{"format": 99}'),
        ):
            self.start(self.KINDS)
            self.assertEqual(256, self.protected())
            damage()
            self.start(self.KINDS, memory_protection=False)
            self.assertEqual(7, self.protected())

    def test_protects_even_if_the_undo_file_cannot_be_written(self):
        self.make_host()
        self.add_high('high', 0)
        full = OSError(errno.ENOSPC, 'No space left on device')
        with mock.patch('nova_priority.files.write_json', side_effect=full):
            self.start(self.KINDS)
            self.assertEqual(256 * MIB, self.metric('memory_protected_bytes'))
            self.start(self.KINDS, memory_protection=False)
        self.assertEqual(0, self.protected())

    def test_refused_undo_is_tried_again(self):
        self.make_host()
        self.add_high('high', 0)
        self.start(self.KINDS)
        with self.refusing('memory.low'):
            self.reload(memory_protection=False)
            self.run_for(3)
            self.assertIn('HostError', self.report('memory_protection').error)
        self.run_for(3)
        self.assertIsNone(self.report('memory_protection').error)
        self.assertEqual(0, self.protected())

    def test_slice_goes_through_systemd(self):
        self.make_host(systemd_version=252)
        self.file.write_text('max')
        calls = []

        def set_properties(unit, MemoryLow):
            calls.append((unit, MemoryLow))
            self.file.write_text(MemoryLow.replace('infinity', 'max'))

        self.useFixture(
            fixtures.MockPatch(
                'nova_priority.host.systemd.set_properties', set_properties
            )
        )
        self.add_high('high', 0)
        self.start(self.KINDS)
        self.run_for(10)
        self.agent.release()
        self.assertEqual(
            [
                ('high_prio_machine.slice', str(256 * MIB)),
                ('high_prio_machine.slice', 'infinity'),
            ],
            calls,
        )

    def test_only_what_was_read_back_is_reported(self):
        def assert_reported(mib):
            self.run_for(4)
            report = self.report('memory_protection')
            self.assertEqual(bool(mib), report.in_force)
            self.assertEqual(mib * MIB, self.metric('memory_protected_bytes'))

        self.make_host()
        self.add_high('high', 0)
        with self.refusing('memory.low'):
            self.start(self.KINDS)
            assert_reported(0)
        assert_reported(256)
        shutil.rmtree(str(self.file.parent))
        assert_reported(0)

    def assert_off(self, *features):
        self.add_high('high', 1024)
        self.start(self.KINDS)
        report = self.report('memory_protection')
        self.assertEqual(features, tuple(m.feature for m in report.missing))
        self.assertEqual('off', report.summary[:3])
        self.assertEqual(0, self.protected())

    def test_mount_that_does_not_hand_protection_down_is_reported(self):
        self.make_host(handed_down=False)
        self.assert_off('memory.low')

    def test_none_is_claimed_while_the_generational_lru_is_on(self):
        self.make_host()
        switch = self.host.put('sys/kernel/mm/lru_gen/enabled', '0x0007')
        self.add_high('high', 0)
        self.start(self.KINDS)
        (missing,) = self.report('memory_protection').missing
        self.assertIn('multi-generational LRU', missing.cause)
        self.assertEqual(0, self.metric('memory_protected_bytes'))
        self.assertEqual(256, self.protected())

        # The other bits do nothing without the first.
        switch.write_text('0x0006\n')
        self.run_for(62)
        self.assertFalse(self.report('memory_protection').missing)
        self.assertEqual(256 * MIB, self.metric('memory_protected_bytes'))

    def test_cgroup_v1_is_no_fault(self):
        self.make_host('v1')
        self.assert_off()


def disks(*specs):
    return '<devices>{}</devices>'.format(
        ''.join(
            f'<disk><driver cache="{cache}"/><source {source}/>{more}</disk>'
            for cache, source, more in specs
        )
    )


class ReclaimTest(MemoryTestCase):
    KINDS = [reclaim.Reclaim]

    def setUp(self):
        super().setUp()
        self.make_host()
        self.dropped = []
        self.gain = 0
        self.drop = self.useFixture(
            fixtures.MockPatch(
                'nova_priority.host.pagecache.drop', side_effect=self._drop
            )
        ).mock
        self.set_free(5)

    def _drop(self, path):
        self.dropped.append(path.name)
        self.set_free(self.free + self.gain)

    def set_free(self, mib):
        self.free = mib
        self.host.put(
            'proc/meminfo.new',
            f'MemTotal: 102400 kB\nMemFree: {mib * 1024} kB\n'
            f'Cached: {(50 - mib) * 1024} kB\nSwapCached: 7 kB',
        ).replace(self.host.root / 'proc/meminfo')

    def add_disk(self, name, vm_class='low'):
        extra = disks(('writeback', f'file="/{name}"', ''))
        self.add_vm(name, vm_class, extra=extra)

    def settle(self, seconds=0):
        for _ in range(seconds + 1):
            for thread in threading.enumerate():
                if thread.name == 'reclaim':
                    thread.join()
            self.run_for(1 if seconds else 0)

    def test_only_what_low_vms_alone_cache(self):
        self.add_disk('high', 'high')
        self.add_disk('ordinary', None)
        base = '<backingStore><source file="/base"/></backingStore>'
        self.add_vm(
            'low',
            extra=disks(
                ('writeback', 'file="/overlay"', base),
                ('writethrough', 'dev="/dev/volume"', ''),
                ('none', 'file="/direct"', ''),
                ('writeback', 'file="/shared"', '<shareable/>'),
                ('writeback', 'protocol="rbd" name="pool/a"', ''),
            ),
        )
        self.start(self.KINDS)
        options = {'memory_reclaim_free_percent': 10}
        self.assertEqual(['reclaimed'], self.dry_run(*self.KINDS, **options))
        self.assertEqual([], self.dropped)

        self.start(self.KINDS, **options)
        self.settle()
        self.assertEqual(['overlay', 'volume'], self.dropped)
        (cap,) = self.report('memory_reclaim').caps
        self.assertEqual(
            '5.0 % of memory is free, and the mark is 10 %', cap.reason
        )

    def test_stops_when_enough_is_free_and_vms_take_turns(self):
        for name in 'abc':
            self.add_disk(name)
        self.gain = 4
        self.start(self.KINDS, memory_reclaim_free_percent=10)
        self.settle(10)
        self.assertEqual(['a', 'b'], self.dropped)
        self.assertEqual(8 * MIB, self.metric('memory_reclaimed_bytes_total'))
        self.set_free(9)
        self.settle(10)
        self.assertEqual(['a', 'b', 'c'], self.dropped)

    def test_disk_that_hangs_holds_up_neither_loop_nor_release(self):
        self.add_disk('a')
        self.add_disk('b')
        entered, answer = threading.Event(), threading.Event()
        self.addCleanup(answer.set)
        self.drop.side_effect = lambda path: entered.set() or answer.wait()
        self.start(self.KINDS, memory_reclaim_free_percent=10)
        self.assertTrue(entered.wait(60))
        self.run_for(30)
        self.agent.release()
        answer.set()
        self.settle()
        self.assertEqual(1, self.drop.call_count)

    def test_refused_reclaim_is_not_reported(self):
        self.add_disk('a')
        self.drop.side_effect = PermissionError('no')
        self.start(self.KINDS, memory_reclaim_free_percent=10)
        for _ in range(6):
            self.settle(1)
            self.assertEqual([], self.report('memory_reclaim').caps)
        self.drop.side_effect = None
        self.settle(6)
        self.assertEqual(1, len(self.report('memory_reclaim').caps))

    def test_failure_is_counted_but_a_vm_that_has_gone_is_not(self):
        self.add_disk('a')
        self.add_disk('b')
        self.drop.side_effect = [FileNotFoundError(), PermissionError('no')]
        self.start(self.KINDS, memory_reclaim_free_percent=10)
        self.settle(1)
        self.assertEqual(1, self.report('memory_reclaim').errors)
        self.assertIn('Cannot reclaim page cache: no', self.log.output)
