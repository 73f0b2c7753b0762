"""The deb comes and goes under running VMs, and harms none."""

from tests.hosts import base
from tests.hosts import readme

_RELEASE_1_0_0 = 'dc6b26d'
_REMOVE = f'apt-get remove --yes {" ".join(base.PACKAGES)}'
_PURGE = f'apt-get purge --yes {" ".join(base.PACKAGES)}'
_AGENT = 'nova-priority-agent'
_DOMAIN = """\
<domain type='qemu'>
  <name>{name}</name>
  <memory unit='MiB'>32</memory>
  <vcpu cpuset='{cpus}'>1</vcpu>
  <cputune><emulatorpin cpuset='12-13'/></cputune>
  <resource><partition>{partition}</partition></resource>
  <os><type arch='x86_64' machine='pc'>hvm</type></os>
  <seclabel type='none' model='apparmor'/>
  <devices><controller type='usb' model='none'/></devices>
</domain>
"""
_VMS = {
    'high': ('/high_prio_machine', '0'),
    'low': ('/low_prio_machine', '0-13'),
    'ordinary': ('/machine', '12-13'),
}


class PackageTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.host.reset()
        self.host.configure(readme.settings())

    def _start_vms(self):
        """Start paused VMs. Nova, or a profile for each, would be slow."""
        for name, (partition, cpus) in _VMS.items():
            self.host.run(
                'virsh create --paused /dev/stdin',
                input=_DOMAIN.format(
                    name=name, partition=partition, cpus=cpus
                ),
            )
        self.pids = {name: self.host.pid(name) for name in _VMS}

    def assertUnharmed(self):
        self.assertEqual(
            self.pids, {name: self.host.pid(name) for name in self.pids}
        )
        self.assertHeldBack('low')

    def assertStayUnharmed(self):
        self.assertUnharmed()
        self.host.run('systemctl daemon-reload; systemctl restart libvirtd')
        # This waits until libvirt has reconnected to each VM.
        self.host.run('virsh domstats --block')
        self.assertUnharmed()

    def test_takes_over_from_pip(self):
        source = f'{base.SCRATCH}/release'
        self.host.send_source(source, _RELEASE_1_0_0)
        self.host.run(
            f'python3 -m pip {base.PIP_INSTALL} --break-system-packages '
            f'{source}\n'
            '/usr/local/bin/nova-priority install\n'
            'systemctl daemon-reload\n'
            'systemctl restart libvirtd\n'
            f'systemctl enable --now {_AGENT}'
        )
        self._start_vms()

        said = self.host.install()
        self.assertUnharmed()
        uninstall = (
            'python3 -m pip uninstall --break-system-packages nova-priority'
        )
        self.assertIn(uninstall, said)
        base.until(
            lambda: self.host.check(program='/usr/bin/nova-priority').details(
                'agent forecast', 'success'
            ),
            'a forecast beside the old copy',
        )
        self.host.run(uninstall, input='y\n')
        self.assertStayUnharmed()

        agent = self.host.unit(_AGENT, 'MainPID')
        self.assertIn(
            f'\0/usr/bin/{_AGENT}\0', self.host.read(f'/proc/{agent}/cmdline')
        )
        self.assertEqual('enabled', self.host.unit(_AGENT, 'UnitFileState'))
        self.assertEqual(
            '',
            self.host.attempt(
                'find /etc/systemd/system -xtype l\n'
                'grep -rl /usr/local/bin/nova-priority /etc'
            ).stdout,
        )
        self.host.launch_nova()
        report = self.host.check('--probe')
        self.assertEqual(0, report.exit_code, report)

    def test_removal(self):
        self.host.install()
        installed = self.host.versions()
        self._start_vms()

        refused = self.host.attempt(_REMOVE)
        self.assertNotEqual(0, refused.returncode)
        said = refused.stdout + refused.stderr
        self.assertIn('Mixing is on', said)
        self.assertRegex(said, 'VMs are running .(high, low|low, high)')
        self.assertEqual(installed, self.host.versions())
        self.assertEqual('active', self.host.unit(_AGENT, 'ActiveState'))
        self.assertUnharmed()

        self.host.run(f'NOVA_PRIORITY_FORCE_REMOVAL=1 {_REMOVE}')
        self.assertEqual({}, self.host.versions())
        self.assertStayUnharmed()

        self.host.run(_PURGE)
        self.assertStayUnharmed()
        self.assertEqual(
            '',
            self.host.run(
                "find /etc /usr /var/lib -name '*nova?priority*' "
                "-o -name '*_prio_machine*'"
            ),
        )

    def test_removal_beside_an_ordinary_vm_needs_no_force(self):
        self.host.install()
        self.host.configure()
        partition, cpus = _VMS['ordinary']
        self.host.run(
            'virsh create --paused /dev/stdin',
            input=_DOMAIN.format(name='vm', partition=partition, cpus=cpus),
        )
        pid = self.host.pid('vm')
        self.host.run(_PURGE)
        self.host.run('systemctl restart libvirtd; virsh domstats --block')
        self.assertEqual({}, self.host.versions())
        self.assertEqual(pid, self.host.pid('vm'))
