"""What nova-compute sees of the low partition, on hosts made of files."""

import testtools

from nova_priority.host import lease
from nova_priority.host import sighting
from tests.unit import fake_host

SLICE, PLAIN = 'low_prio_machine.slice', 'low_prio_machine.partition'


class SightingTest(testtools.TestCase):
    def make_host(self, mode='v2'):
        self.host = self.useFixture(fake_host.FakeHost(mode))
        self.top = self.host.partitions().mounts.require('cpu').path
        if mode != 'v2':
            self.host.put(self.top / 'release_agent')

    def assert_sees(self, wanted):
        self.assertEqual(wanted, sighting.low_partition(self.host.root))

    def hold_back(self, name):
        (self.top / name).mkdir(exist_ok=True)
        self.host.put(self.top / name / 'cpu.idle', 1)

    def test_unused_then_unprotected_then_protected_then_relieved(self):
        for mode in ('v1', 'hybrid', 'v2'):
            for name in (SLICE, PLAIN):
                self.make_host(mode)
                self.assert_sees('unused')
                (self.top / name).mkdir()
                self.assert_sees('none')
                self.hold_back(name)
                self.assert_sees('idle')
                lease.grant(600, 'a start', self.host.root)
                self.assert_sees('relief')

    def test_a_container_with_a_tree_of_its_own_or_none(self):
        self.make_host('v2')
        self.hold_back(SLICE)
        self.host.put(self.top / 'cgroup.type', 'domain')
        self.assert_sees('unknown')

        self.make_host('v1')
        self.hold_back(SLICE)
        (self.top / 'release_agent').unlink()
        self.assert_sees('unknown')

        self.host.put('proc/self/mountinfo', '1 0 8:1 / / rw - ext4 /dev/a rw')
        self.assert_sees('unknown')

    def test_of_two_layouts_the_weaker_counts_until_a_vm_shows_which(self):
        self.make_host()
        self.hold_back(SLICE)
        (self.top / PLAIN).mkdir()
        self.assert_sees('none')
        self.host.add_vm('machine.slice')
        self.assert_sees('idle')
