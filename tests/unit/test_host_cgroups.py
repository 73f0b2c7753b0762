import shutil

import testtools

from nova_priority.host import cgroups
from tests.unit import fake_host


class FindTest(testtools.TestCase):
    def _host(self, *args, **kwargs):
        self.host = self.useFixture(fake_host.FakeHost(*args, **kwargs))
        return self.host

    def _find(self):
        return cgroups.find(self.host.root)

    def test_v1_with_controllers_mounted_together(self):
        host = self._host('v1')
        mounts = self._find()
        self.assertEqual('v1', mounts.mode)
        self.assertEqual((host.top / 'cpu,cpuacct', 1), mounts.require('cpu'))
        self.assertEqual(mounts.require('cpu'), mounts.require('cpuacct'))
        self.assertEqual((host.top / 'cpuset', 1), mounts.require('cpuset'))

    def test_v2(self):
        host = self._host('v2')
        mounts = self._find()
        self.assertEqual('v2', mounts.mode)
        for name in ('cpu', 'cpuset', 'blkio'):
            self.assertEqual((host.top, 2), mounts.require(name))

    def test_hybrid_with_a_controller_on_each_side(self):
        host = self._host('hybrid', v1=['cpu', 'cpuset'])
        host.put('sys/fs/cgroup/unified/cgroup.controllers', 'io')
        mounts = self._find()
        self.assertEqual('hybrid', mounts.mode)
        self.assertEqual((host.top / 'cpu', 1), mounts.require('cpu'))
        self.assertEqual((host.top / 'unified', 2), mounts.require('blkio'))

    def test_missing_controller_is_named_once(self):
        self._host('v1', v1=['cpuset', 'cpuacct'])
        mounts = self._find()
        self.assertEqual(['cpu'], mounts.missing(['cpu', 'cpuset', 'cpu']))
        error = self.assertRaises(
            cgroups.MissingController, mounts.require, 'cpu'
        )
        self.assertIn('the controller cpu.', str(error))

    def test_whole_hierarchy_wins_over_a_bind_mount_of_a_part(self):
        host = self._host('v1', v1=[])
        host.mount('before', 'cpu', subtree='/docker/a')
        host.mount('whole', 'cpu')
        host.mount('after', 'cpu', subtree='/docker/b')
        self.assertEqual(host.top / 'whole', self._find().require('cpu').path)

    def test_mount_of_a_network_plug_in_changes_nothing(self):
        for mode in 'v1', 'hybrid', 'v2':
            host = self._host(mode, systemd_version=252)
            before = self._find()
            host.mount(host.root / 'run/calico/cgroup', '', kind='cgroup2')
            self.assertEqual(before, self._find())

    def test_without_systemd_libvirt_uses_any_cgroup2(self):
        host = self._host('v1')
        host.mount(host.root / 'run/calico/cgroup', '', kind='cgroup2')
        self.assertEqual('hybrid', self._find().mode)

    def test_hidden_mount_is_passed_over(self):
        host = self._host('v1', v1=['cpu'])
        host.mount('hidden', 'cpu')
        shutil.rmtree(str(host.top / 'hidden'))
        self.assertEqual(host.top / 'cpu', self._find().require('cpu').path)

    def test_odd_mount_points(self):
        host = self._host('v1', v1=[])
        host.mount('a - b', 'cpu')
        with (host.root / 'proc/self/mountinfo').open('ab') as table:
            table.write(b'9 1 0:9 / /mnt/caf\xe9\r\x0c rw - tmpfs  rw\n')
        self.assertEqual(host.top / 'a - b', self._find().require('cpu').path)

    def test_no_cgroups(self):
        self._host('v1', v1=[])
        self.assertEqual('none', self._find().mode)
