"""The agent on real cgroups, beside a real libvirtd.

A waterline of 0 with a low floor starves the low VMs, however busy or idle
this machine is.
"""

from concurrent import futures
import contextlib
import fcntl
import os
import signal
import socket
import sys
import time

import libvirt
from lxml import etree

from nova_priority import domain
from nova_priority import weights
from nova_priority.host import cpu_quota
from nova_priority.host import partitions
from nova_priority.host import protection
from nova_priority.host import writer
from tests.e2e import base
from tools.cloud import agent
from tools.cloud import guest
from tools.cloud import libvirtd
from tools.cloud import machine
from tools.cloud import sandbox
from tools.cloud import waiting

HIGH, LOW = '/high_prio_machine', '/low_prio_machine'
STARVE = {'cpu_waterline': 0, 'cpu_waterline_floor': 0.5}
MIGRATE = (
    libvirt.VIR_MIGRATE_LIVE
    | libvirt.VIR_MIGRATE_PEER2PEER
    | libvirt.VIR_MIGRATE_UNSAFE
)
WITHOUT_IDLE = """\
import sys
from nova_priority.cmd import agent
from nova_priority.host import protection
protection.has_idle = lambda partitions: False
sys.exit(agent.main())
"""


class Host:
    def __init__(self, box):
        self.box = box
        self.dedicated, self.shared = machine.usable_cpus()[:2]
        self.both = f'{self.dedicated},{self.shared}'
        self.agent = agent.Agent(
            box,
            {
                'cpu_dedicated_set': self.dedicated,
                'cpu_shared_set': self.shared,
                'cpu_priority_mix_enable': True,
            },
        )
        self.daemon = libvirtd.Libvirtd(box)
        self.daemon.install_hook([self.agent.config_file])
        self.daemon.start()

    @property
    def partitions(self):
        return partitions.find(self.box.path('/'))

    @property
    def mechanism(self):
        return protection.mechanism(self.partitions)

    @property
    def cap(self):
        return cpu_quota.find(self.partitions, 'low')

    def is_at_rest(self):
        return self.cap.is_capped() and not self.agent.metric('relief_active')

    def boot_low(self, name, **kwargs):
        return guest.boot(self.daemon, name, LOW, self.both, **kwargs)


class AgentTest(base.TestCase):
    @classmethod
    def setUpClass(cls):
        base.require()
        box = sandbox.Sandbox().__enter__()
        cls.addClassCleanup(box.close)
        cls.host = host = Host(box)
        cls.agent = host.agent
        cls.high = guest.boot(
            host.daemon, 'high', HIGH, str(host.dedicated), True, busy=False
        )
        cls.low = host.boot_low('low', vcpus=2)
        cls.protected = host.mechanism

    def start(self, host=None, command=agent.COMMAND, **options):
        keeper = (host or self.host).agent
        keeper.configure(**options)
        keeper.start(command)
        self.addCleanup(keeper.process.stop)
        if 'cpu_waterline' in options:
            self.until((host or self.host).cap.is_capped, 'the cap')

    def until(self, condition, what):
        self.agent.process.wait_until(condition, what)

    def drift(self, vm_class):
        """Reset a partition, and wait until it is repaired.

        No relief may be in force, since its weights would pass for right.
        """
        layout = self.host.partitions
        right = protection.read(layout, vm_class)
        default = weights.Setting(weights.DEFAULT)
        protection.write(layout, vm_class, default, writer.Writer(), 'drift')
        self.until(
            lambda: protection.read(layout, vm_class) == right, 'the repair'
        )

    def is_held(self, vm):
        found = [*vm.vcpu_affinity(), vm.emulator_affinity()]
        return all(cpus == {self.host.shared} for cpus in found)

    def assert_only_static_protection(self):
        self.assertEqual(self.protected, self.host.mechanism)
        self.assertFalse(self.host.cap.is_capped())
        both = {self.host.dedicated, self.host.shared}
        self.assertEqual([both, both], self.low.vcpu_affinity())
        self.assertEqual(both, self.low.emulator_affinity())
        run = self.host.box.path('/run/nova-priority')
        self.assertFalse((run / 'relief.json').exists())
        self.assertEqual([], list(run.glob('undo/*')))

    @contextlib.contextmanager
    def relief(self):
        """Migrate to a host that never answers, until the block ends."""
        with self.host.box.network():
            silent = socket.create_server(('127.0.0.1', 0))
        uri = f'qemu+tcp://127.0.0.1:{silent.getsockname()[1]}/system'
        # In libvirt 9, a call that waits can block others on its connection.
        own = libvirt.open(self.host.daemon.uri)
        self.addCleanup(own.close)
        with futures.ThreadPoolExecutor() as pool, silent:
            pool.submit(own.lookupByName('low').migrateToURI, uri, MIGRATE)
            self.until(lambda: self.host.mechanism == 'none', 'relief')
            yield

    def test_drift_is_repaired_and_counted(self):
        self.start()
        for vm_class in partitions.CLASSES:
            self.drift(vm_class)
        self.assertEqual(3, self.agent.metric('repairs_total'))

    def test_metrics_name_each_vm_by_uuid(self):
        self.start()
        labels = {'uuid': self.low.domain.UUIDString(), 'priority': 'low'}
        before = self.low.schedstat()
        # A scrape may reuse a reading of the last half second.
        time.sleep(0.5)
        run = self.agent.metric('vm_vcpu_run_seconds_total', **labels)
        wait = self.agent.metric('vm_vcpu_wait_seconds_total', **labels)
        after = self.low.schedstat()
        self.assertTrue(before.run - 1e-6 <= run <= after.run + 1e-6)
        self.assertTrue(before.wait - 1e-6 <= wait <= after.wait + 1e-6)
        self.until(lambda: self.agent.metric('cpu_lent_seconds_total'), 'use')
        self.assertEqual(1, self.agent.metric('vms', priority='high'))

    def test_waterline_holds_reloads_and_ends_with_the_agent(self):
        self.start(cpu_waterline=0, cpu_waterline_floor=5)
        cpus = 0.05 * os.cpu_count()
        began, before = time.monotonic(), self.host.cap.used()
        self.until(lambda: self.host.cap.used() > before + 2 * cpus, 'work')
        # Two seconds' worth of the cap. Other load can only make it longer.
        self.assertGreater(time.monotonic() - began, 1.5)

        self.agent.reload(cpu_waterline='half')
        self.until(lambda: self.agent.metric('reload_failed'), 'the refusal')
        self.assertAlmostEqual(cpus, self.agent.metric('cpu_cap_cpus'))
        self.agent.reload(cpu_waterline=0, cpu_waterline_floor=10)
        doubled = self.host.cap.value(2 * cpus)
        self.until(
            lambda: self.host.cap.file.read_text().strip() == doubled, 'reload'
        )

        self.agent.stop()
        self.assertEqual(0, self.agent.process.returncode)
        self.assert_only_static_protection()

    def test_vm_with_its_own_quota_starts_and_keeps_it(self):
        self.start(
            cpu_waterline=0, cpu_waterline_floor=20, relief_max_seconds=0
        )
        # The hook makes room for it, even if the agent cannot.
        self.agent.process.send_signal(signal.SIGSTOP)
        self.addCleanup(self.agent.process.send_signal, signal.SIGCONT)
        root = self.low.xml(persistent=True)
        for element in root.xpath('uuid | devices/serial | devices/console'):
            element.getparent().remove(element)
        root.find('name').text = 'limited'
        root.append(etree.XML('<cputune><quota>80000</quota></cputune>'))
        limited = self.host.daemon.connection.createXML(
            etree.tostring(root, encoding='unicode')
        )
        self.addCleanup(limited.destroy)
        self.agent.process.send_signal(signal.SIGCONT)
        cap = self.host.cap
        usual = cap.value(0.2 * os.cpu_count())
        self.until(lambda: cap.file.read_text().strip() == usual, 'the cap')
        self.agent.stop()
        self.assertEqual(80000, limited.schedulerParameters()['vcpu_quota'])
        self.assert_only_static_protection()

    def test_vms_come_and_go_during_relief(self):
        self.start(**STARVE, relief_max_seconds=600)
        with self.relief():
            self.assertTrue(self.is_held(self.low))
            new = self.host.boot_low('new', busy=False)
            self.until(lambda: self.is_held(new), 'the new VM to be held')
            # The hook of that start has honoured the lease.
            self.assertEqual(1, self.agent.metric('reliefs_total'))
            self.assertFalse(self.host.cap.is_capped())
            self.assertEqual([], new.xml().xpath('cputune/*'))
            new.domain.destroy()
        self.until(self.host.is_at_rest, 'relief to end')
        self.assertEqual(self.protected, self.host.mechanism)
        self.assertFalse(self.is_held(self.low))
        reports = self.agent.status()['resources'].values()
        self.assertEqual({None}, {report['error'] for report in reports})

    def test_relief_ends_though_the_job_does_not(self):
        self.start(**STARVE, relief_max_seconds=3, relief_max_percent=1)
        with self.relief():
            self.until(lambda: self.agent.metric('relief_waiting_vms'), 'it')
            self.assertEqual(self.protected, self.host.mechanism)
            self.assertFalse(self.is_held(self.low))
            self.agent.stop()

    def test_next_start_or_release_puts_a_killed_agent_right(self):
        for recover in (self.start, lambda: self.agent.run('--release')):
            self.start(**STARVE, relief_max_seconds=600)
            with self.relief():
                self.agent.process.kill()
                self.agent.process.wait()
            waiting.until(
                lambda: not self.low.domain.jobInfo()[0], 'the job to end'
            )
            recover()
            self.assert_only_static_protection()
            self.agent.stop()

    def test_relief_ends_with_an_agent_that_hangs_or_is_killed(self):
        self.start(**STARVE, relief_max_seconds=600)
        name = 'cpu.shares' if self.host.cap.version == 1 else 'cpu.weight'
        shares = self.low.cgroup() / name
        usual = shares.read_text()
        with self.relief():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                self.until(lambda: shares.read_text() != usual, 'the weight')
                self.until(lambda: self.host.mechanism == 'none', 'relief')
                self.agent.process.send_signal(number)
                try:
                    waiting.until(
                        lambda: (
                            self.host.mechanism == self.protected
                            and shares.read_text() == usual
                        ),
                        'the guard',
                    )
                finally:
                    self.agent.process.send_signal(signal.SIGCONT)
        self.agent.run('--release')
        self.assert_only_static_protection()

    def test_release_needs_nothing_of_the_run_folder(self):
        self.start(**STARVE, relief_max_seconds=600)
        with self.relief():
            self.agent.process.kill()
            self.agent.process.wait()
            waiting.until(
                lambda: self.host.mechanism == self.protected, 'the guard'
            )
            self.host.box.run('rm', '-rf', '/run/nova-priority')
        self.agent.run('--release')
        self.assert_only_static_protection()

    def test_quota_of_a_dead_vm_does_not_keep_the_cap_off(self):
        if self.host.cap.version == 2:
            self.skipTest('Only cgroup v1 refuses such a cap')
        group = self.host.cap.file.with_name('qemu-99-dead.libvirt-qemu')
        group.mkdir()
        self.addCleanup(group.rmdir)
        (group / cpu_quota.V1_QUOTA).write_text('80000')
        self.start(**STARVE)
        self.agent.stop()
        self.assertEqual('80000\n', (group / cpu_quota.V1_QUOTA).read_text())

    def test_starved_vm_starts_migrates_and_stops_and_carries_nothing(self):
        peer = Host(self.make_sandbox('host2', self.host.box))
        self.start(**STARVE, relief_max_seconds=600)
        self.start(peer, **STARVE, relief_max_seconds=600)
        vm = self.host.boot_low('mover')
        cpuset = vm.xml().find('vcpu').get('cpuset')
        self.until(self.host.is_at_rest, 'relief to end')
        reliefs = self.agent.metric('reliefs_total')
        self.assertGreater(reliefs, 0)

        vm.domain.migrateToURI(peer.daemon.migration_uri, MIGRATE)
        self.assertGreater(self.agent.metric('reliefs_total'), reliefs)
        self.assertGreater(peer.agent.metric('reliefs_total'), 0)
        moved = guest.Guest(peer.daemon, 'mover')
        self.assertEqual(cpuset, moved.xml().find('vcpu').get('cpuset'))
        self.assertEqual([], moved.xml().xpath('cputune/*'))
        self.until(peer.is_at_rest, 'relief to end')
        moved.domain.destroy()

    def test_guest_that_is_asked_to_shut_down_gets_relief(self):
        self.start(**STARVE, relief_max_seconds=600)
        self.until(self.host.cap.is_capped, 'the cap')

        def announce(deadline):
            self.low.domain.setMetadata(
                libvirt.VIR_DOMAIN_METADATA_ELEMENT,
                domain.shutdown_notice(deadline),
                'priority',
                domain.NAMESPACE,
                libvirt.VIR_DOMAIN_AFFECT_LIVE,
            )

        announce(time.time() + 600)
        self.addCleanup(announce, 0)
        self.until(lambda: self.agent.metric('relief_active'), 'relief')
        self.assertIsNone(self.low.xml(persistent=True).find('metadata/*'))

    def test_libvirtd_hangs_and_restarts_and_a_vm_dies_unseen(self):
        doomed = self.host.boot_low('doomed', busy=False).pid
        self.start(relief_max_seconds=0)
        self.host.daemon.process.send_signal(signal.SIGSTOP)
        try:
            os.kill(doomed, signal.SIGKILL)
            self.drift('low')
            self.until(
                lambda: (
                    self.agent.metric('vm_cpu_seconds_total', domain='doomed')
                    is None
                ),
                'the dead VM to be skipped',
            )
            self.assertTrue(
                self.agent.metric('vm_cpu_seconds_total', domain='low')
            )
        finally:
            self.host.daemon.process.send_signal(signal.SIGCONT)
        self.host.daemon.restart()
        self.drift('low')
        self.assertEqual(0, self.agent.metric('errors_total'))

    def test_second_copy_refuses(self):
        self.start(cpu_waterline=50)
        for args in ((), ('--release',)):
            result = self.agent.run(*args, check=False)
            self.assertEqual(1, result.returncode)
            self.assertIn('already running', result.stderr)
        self.assertTrue(self.host.cap.is_capped())

    def test_dry_run_once_and_release(self):
        self.agent.configure(**STARVE)
        printed = self.agent.run('--once', '--dry-run').stdout
        self.assertIn(f'{self.host.cap.file.name}: ', printed)
        self.assertIn('(the waterline is 0 % of the host', printed)
        self.assert_only_static_protection()
        self.agent.run('--once')
        self.assertTrue(self.host.cap.is_capped())
        self.agent.run('--release')
        self.assert_only_static_protection()

    def test_kernel_without_cpu_idle(self):
        self.addCleanup(self.agent.run, '--release')
        self.start(command=(sys.executable, '-c', WITHOUT_IDLE))
        self.assertEqual('weight', self.host.mechanism)
        self.assertEqual(1, self.agent.metric('mechanism', mechanism='weight'))
        self.assertEqual(
            1, self.agent.metric('feature_missing', feature='cpu.idle')
        )
        self.drift('low')

    def test_beside_skylark(self):
        self.addCleanup(self.agent.run, '--release')
        layout, theirs = self.host.partitions, weights.Setting(7)
        with self.host.box.path('/run/skylarkd.pid').open('w') as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            protection.write(layout, 'low', theirs, writer.Writer(), 'Skylark')
            self.agent.configure(**STARVE)
            self.agent.start()
            self.addCleanup(self.agent.stop)
            missing = self.agent.metric('feature_missing', feature='waterline')
            self.assertEqual(1, missing)
            self.agent.stop()
        self.assertEqual(theirs, protection.read(layout, 'low'))
        self.assertFalse(self.host.cap.is_capped())
