import os
import signal
import subprocess

import testtools

from nova_priority.host import domains
from nova_priority.host import procfs
from tests.unit import agent_base

EXTRA = """
<metadata>
  <x:instance xmlns:x="http://example.org/"><x:name>no</x:name></x:instance>
  <nova:instance xmlns:nova="http://openstack.org/xmlns/libvirt/nova/1.1">
    <nova:name>w&#233;b &lt;1&gt;</nova:name>
  </nova:instance>
</metadata>
<iothreads>1</iothreads>
<cputune>
  <period>50000</period><quota>40000</quota>
  <global_quota>90000</global_quota><emulator_quota>-1</emulator_quota>
  <vcpupin vcpu="1" cpuset="2-4,^3"/><emulatorpin cpuset="7"/>
</cputune>"""


class FinderTest(agent_base.TestCase):
    def setUp(self):
        super().setUp()
        self.make_host()
        self.finder = domains.Finder(str(self.host.root / 'run/libvirt/qemu'))

    def test_before_libvirt_has_run(self):
        self.assertEqual((), self.finder.find())

    def test_fields(self):
        fake = self.add_vm('a', cpuset='0-1', vcpus=2, extra=EXTRA)
        (vm,) = self.finder.find()
        self.assertEqual(
            ('a', 'uuid-of-a', 'w\xe9b <1>', 'low', fake.pid), vm[:5]
        )
        self.assertEqual({0: fake.pid + 1, 1: fake.pid + 2}, vm.vcpus)
        self.assertEqual(
            {
                'emulator': {7},
                'vcpu0': {0, 1},
                'vcpu1': {2, 4},
                'iothread1': {0, 1},
            },
            vm.pins,
        )
        self.assertEqual({0, 1, 2, 4}, vm.vcpu_cpus)
        self.assertEqual(
            {
                '': (90000, 100000),
                'vcpu0': (40000, 50000),
                'vcpu1': (40000, 50000),
            },
            vm.quotas,
        )
        self.assertEqual('a', vm.xml().findtext('name'))
        fake.file.unlink()
        self.assertIsNone(vm.xml())

    def test_project_as_each_release_of_nova_writes_it(self):
        for version, project, expected in (
            ('1.0', '<n:project uuid="id">a &amp; b</n:project>', 'id,a & b'),
            ('1.1', '<n:project uuid="id">web</n:project>', 'id,web'),
            ('1.1', '<n:project uuid="id">N/A</n:project>', 'id,'),
            ('1.1', '', ','),
        ):
            self.add_vm('a', extra=agent_base.owner(project, version))
            (vm,) = domains.Finder(self.finder.state_dir).find()
            self.assertEqual(expected, f'{vm.project_id},{vm.project_name}')

    def test_cgroup_must_be_the_domains_own(self):
        scope = r'low_prio_machine.slice/machine-qemu\x2d1\x2da.scope'
        nested = 'a.partition/b.partition/qemu-1-a.libvirt-qemu'
        fake = self.add_vm('a')
        for fake.cgroup, expected in (
            (f'{scope}/libvirt', scope),
            (f'../../{scope}', scope),
            (nested, nested),
            ('system.slice/libvirtd.service', None),
            ('machine/qemu-12-other.libvirt-qemu', None),
        ):
            (vm,) = domains.Finder(self.finder.state_dir).find()
            self.assertEqual(expected, vm.cgroup)

    def test_same_object_until_a_domain_changes(self):
        fake = self.add_vm('a')
        found = self.finder.find()
        self.assertIs(found, self.finder.find())
        fake.set_job(None, state='shutdown')
        self.assertEqual([domains.STOP], [vm.job for vm in self.finder.find()])

    def test_dead_and_damaged_are_skipped(self):
        self.add_vm('good')
        del self.vms[self.add_vm('dead').pid]
        self.host.put('run/libvirt/qemu/cut.xml', '<domstatus')
        self.host.put('run/libvirt/qemu/odd.xml', '<domstatus/>')
        for _ in range(2):
            self.assertEqual(['good'], [vm.name for vm in self.finder.find()])
            self.now += 60
        self.assertEqual(2, self.log.output.count('Skipping'))


class ProcfsTest(testtools.TestCase):
    def test_real_process_until_it_has_gone(self):
        child = subprocess.Popen(['sleep', '600'])
        self.addCleanup(child.wait)
        self.addCleanup(child.kill)
        pid = child.pid
        child.send_signal(signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)
        self.assertEqual([pid], procfs.threads(pid))
        clock = procfs.RunClock(pid, pid)
        self.addCleanup(clock.close)
        self.assertLessEqual(clock.read(), procfs.schedstat(pid, pid).run)
        self.assertFalse(procfs.is_runnable(pid, pid))
        self.assertFalse(procfs.is_told_to_end(pid))
        child.terminate()
        self.assertTrue(procfs.is_told_to_end(pid))

        child.kill()
        child.wait()
        self.assertEqual([], procfs.threads(pid))
        self.assertIsNone(procfs.schedstat(pid, pid))
        self.assertIsNone(procfs.cpu_seconds(pid))
        self.assertIsNone(clock.read())
        self.assertIsNone(procfs.RunClock(pid, pid).read())
        self.assertFalse(procfs.is_told_to_end(pid))

    def test_own_process(self):
        pid = os.getpid()
        self.assertTrue(procfs.is_runnable(pid, pid))
        before = sum(os.times()[:2])
        seconds = procfs.cpu_seconds(pid)
        self.assertTrue(before - 0.02 <= seconds <= sum(os.times()[:2]) + 0.02)
