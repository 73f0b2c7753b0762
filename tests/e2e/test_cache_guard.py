"""The cache guard without resctrl, on real guests and cgroups."""

import signal
import sys

from nova_priority.host import cpu_quota
from tests.e2e import base
from tests.e2e import test_agent_host
from tools.bench import hostile_rig
from tools.bench import tenant
from tools.cloud import guest
from tools.cloud import waiting

WITHOUT_SIGNAL = """\
import os, sys
from nova_priority.cmd import agent
from nova_priority.host import perf
perf.obstacle = lambda: 'The test wants no counters.'
os.sched_setaffinity(0, {%d})
sys.exit(agent.main())
"""


def cap_of(vm):
    version = 2 if (vm.cgroup() / 'cpu.max').exists() else 1
    control = cpu_quota.of_cgroup(vm.cgroup(), version)
    return control.cpus(control.file.read_text())


class CapTest(base.TestCase):
    def test_caps_follow_the_high_vm_and_spare_nothing_else(self):
        host = test_agent_host.Host(self.make_sandbox())
        high = guest.boot(
            host.daemon,
            'high',
            test_agent_host.HIGH,
            str(host.dedicated),
            True,
        )
        lows = [host.boot_low(name) for name in ('plain', 'limited')]
        lows[1].domain.setSchedulerParameters({'vcpu_quota': 80000})
        own = cpu_quota.of_cgroup(
            lows[1].cgroup() / 'vcpu0', host.cap.version
        ).file
        before = own.read_text()

        def await_caps(cap):
            host.agent.process.wait_until(
                lambda: [cap_of(vm) for vm in lows] == [cap] * 2, 'the caps'
            )

        host.agent.configure(cache_guard=True)
        host.agent.start(
            [sys.executable, '-c', WITHOUT_SIGNAL % host.dedicated]
        )
        await_caps(0.005)
        self.assertIsNone(cap_of(high))
        high.stop_work()
        await_caps(None)
        waiting.until(lambda: own.read_text() == before, 'its own quota')
        high.start_work()
        await_caps(0.005)
        self.assertEqual(0, host.agent.metric('errors_total'))

        host.agent.process.send_signal(signal.SIGKILL)
        host.agent.process.wait()
        host.agent.run('--release')
        self.assertEqual([None, None], [cap_of(vm) for vm in lows])
        self.assertEqual(before, own.read_text())


class OffenderTest(base.TestCase):
    """The real caches decide these, so other load must leave them alone."""

    PROGRAMS = ('as', 'objcopy')

    def setUp(self):
        super().setUp()
        self.host = hostile_rig.Host(self.make_sandbox())

    def test_two_offenders_among_innocent_vms(self):
        host = self.host
        host.order([tenant.SPIN, tenant.STREAM, tenant.CYCLE, tenant.STREAM])
        host.set_guard(0.01)
        for _ in range(3):
            seconds = host.await_verdict({1, 3})
            self.assertEqual(set(), host.offenders() - {1, 3})
            if seconds < hostile_rig.PATIENCE:
                break
        else:
            # The CPUs of a virtual machine share a cache only at times.
            self.skipTest('The canary reached no verdict on this machine.')
        spinning, first, cycling, second = host.sample(b'1', 3, 0).low
        self.assertLess(first + second, 0.2)
        self.assertGreater(min(spinning, cycling), 0.3)

    def test_no_low_vm_is_blamed_for_a_streaming_ordinary_one(self):
        host = self.host
        host.order([tenant.SPIN] * 4)
        host.ordinary.tell(tenant.STREAM)
        host.set_guard(0.01)
        for _ in range(20):
            host.sample(b'1', 1, 0)
            self.assertEqual((set(), 0), (host.offenders(), host.capped()))
        self.assertEqual(
            1, host.agent.metric('in_force', resource='cache_guard')
        )
