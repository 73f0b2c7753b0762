"""What ``check`` says of the partitions, on hosts made of files."""

import shutil

from nova_priority.host import lease
from tests.unit import test_command_check

LOW = test_command_check.LOW
NO_MIXING = test_command_check.NO_MIXING


class TestProtection(test_command_check.HostTestCase):
    def setUp(self):
        super().setUp()
        # These begin on a host that has seen no priority VM and no probe.
        for folder in self.host.top.glob('*machine*'):
            shutil.rmtree(str(folder))

    def start_low_vm(self):
        self.host.add_vm('low_prio_machine.partition')
        self.add_vm(f'<vcpu cpuset="0-13">1</vcpu>{LOW}')

    def test_before_and_after_first_use(self):
        unknown = {'low partition': 'unknown', 'weights': 'unknown'}
        self.assert_finds(unknown, 'check --probe')
        self.protect()
        found = self.assert_finds({})
        self.assertIn('mechanism idle', found['low partition'])
        self.assertIn('has weight 400', found['weights'])

    def test_unprotected_fails_only_where_dedicated_cpus_are_at_stake(self):
        self.start_low_vm()
        self.protect()
        self.host.put('sys/fs/cgroup/low_prio_machine.partition/cpu.idle', 0)

        self.assert_finds({'low partition': 'failure'}, 'unprotected')
        self.add_vm(f'<vcpu cpuset="12-13">1</vcpu>{LOW}')
        self.assert_finds({'low partition': 'warning'}, more=NO_MIXING)
        self.add_vm(f'<vcpu cpuset="0-13">1</vcpu>{LOW}')
        self.assert_finds(
            {'low partition': 'failure', 'running vms': 'warning'},
            'floats over CPUs 0-13, but low VMs now get 12-13',
            more=NO_MIXING,
        )

    def test_misspelt_option(self):
        self.protect()
        self.assert_finds(
            {'configuration': 'warning'},
            'Did you mean [priority] cpu_waterline?',
            more='[priority]\ncpu_waterlin = 5',
        )

    def test_relief_is_no_failure(self):
        self.start_low_vm()
        lease.grant(60, 'vm migrates', self.root)
        self.protect()
        self.assert_finds({'low partition': 'warning'}, 'vm migrates')

    def test_weight_that_was_reset(self):
        self.start_low_vm()
        self.protect()
        self.host.put('sys/fs/cgroup/machine/cpu.weight', 100)
        self.assert_finds({'weights': 'warning'}, 'in place of weight 400')

    def test_high_weight_needs_the_lease_of_an_agent(self):
        self.start_low_vm()
        self.protect()
        self.host.put('sys/fs/cgroup/machine/cpu.weight', 10000)
        self.assert_finds({'weights': 'warning'}, 'can starve')
        lease.grant(60, 'busy', self.root, lease.RAISED_PATH)
        self.assert_finds({})

    def test_says_what_an_older_kernel_loses_without_the_agent(self):
        self.start_low_vm()
        self.protect()
        self.host.put('proc/sys/kernel/osrelease', '6.1.0')
        self.assert_finds({})
        self.lock.close()
        self.assert_finds(
            {'weights': 'warning', 'agent': 'warning'},
            'With all 14 busy, low VMs can take about 1.0 %',
        )
        self.host.put('proc/sys/kernel/osrelease', '7.3.0')
        self.assert_finds({'agent': 'warning'})

    def test_nothing_in_place_and_then_a_hook_of_the_operator(self):
        self.install('--remove', '--force')
        self.lock.close()
        found = {'hook': 'warning', 'agent': 'warning', 'weights': 'unknown'}
        self.assert_finds({**found, 'low partition': 'failure'})

        own = self.host.put('etc/libvirt/hooks/qemu', 'exec /opt/hooks "$@"')
        own.chmod(0o755)
        self.assert_finds({**found, 'low partition': 'warning'})

    def test_skylark_in_place_of_the_agent(self):
        self.lock.close()
        skylark = self.host.hold_lock('run/skylarkd.pid')
        self.assert_finds({'low partition': 'unknown', 'weights': 'unknown'})
        skylark.close()
        self.protect()
        self.host.hold_lock('run/skylarkd.pid')
        self.assertIn('Skylark', self.assert_finds({})['agent'])
