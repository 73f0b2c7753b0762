"""What the deb and the RPM must both do to a host."""

import re

from tests.packages import base

_FORCE = 'NOVA_PRIORITY_FORCE_REMOVAL=1'
_LINK = f'/etc/systemd/system/multi-user.target.wants/{base.AGENT}'
_PIP_UNINSTALL = 'python3 -m pip uninstall'
# Anything else could disturb a VM.
_ALLOWED = re.compile(
    r'daemon-reload|reload (libvirtd|virtqemud).service'
    r'|is-(active|enabled) \S+|is-system-running'
    r'|(preset|enable|disable|start|stop|restart|try-restart) '
    + re.escape(base.AGENT)
)
_LOW_XML = (
    '<domain><resource><partition>/low_prio_machine</partition></resource>'
    '</domain>'
)


class Tests:
    """A subclass gives ``install``, ``upgrade``, ``verify``, ``remove``."""

    kind = None
    library_dir = None

    def setUp(self):
        super().setUp()
        base.build(self.kind)
        self.system = self.useFixture(base.System())

    def calls(self):
        """Return the calls to systemctl, none of which may harm a VM."""
        calls = [
            ' '.join(word for word in call.split() if word[0] != '-')
            for call in self.system.calls()
        ]
        self.assertEqual(
            [], [call for call in calls if not _ALLOWED.fullmatch(call)]
        )
        return calls

    def hook_gets_config(self):
        """Return the paths that the hook's program is told to read."""
        self.system.write(
            '/usr/bin/nova-priority-hook',
            '#!/bin/sh\nprintf %s "$NOVA_PRIORITY_CONFIG"\n',
            '755',
        )
        return self.system.run(f'{base.HOOK} vm migrate begin -', _LOW_XML)

    def assertRefused(self, done, cause):
        self.assertNotEqual(0, done.returncode)
        self.assertIn(cause, base.words(done.stdout))
        self.system.run(
            f'test -x {base.HOOK}; nova-priority-agent --help\n'
            'test -f /lib/systemd/system/low_prio_machine.slice'
        )
        self.assertEqual(
            [],
            [each for each in self.calls() if re.match('stop|disable', each)],
        )

    def assertTakenOver(self):
        self.assertEqual(
            '',
            self.system.run(
                'find /etc/systemd/system -xtype l -o -type f -name "*prio*"'
            ),
        )
        self.assertEqual(
            f'/usr/lib/systemd/system/{base.AGENT}',
            self.system.run(f'readlink -e {_LINK}'),
        )
        self.assertEqual(
            'nova-priority', self.system.run('ls -A /etc/libvirt/hooks/qemu.d')
        )
        self.assertIn(
            'HOOK=/usr/bin/nova-priority-hook',
            self.system.run(f'cat {base.HOOK}'),
        )
        calls = self.calls()
        self.assertIn(
            'daemon-reload', calls[: calls.index(f'try-restart {base.AGENT}')]
        )

    def test_install_upgrade_and_removal(self):
        self.assertEqual('', self.system.nova_loads())
        self.assertNotIn('nova-priority: ', base.succeeded(self.install()))
        calls = self.calls()
        self.assertIn('daemon-reload', calls)
        self.assertIn('reload libvirtd.service', calls)
        self.assertNotIn('reload virtqemud.service', calls)
        # RDO's scripts have this flag.
        self.assertEqual(
            f'{self.library_dir}/nova_priority/__init__.py',
            self.system.nova_loads('-s'),
        )
        # A stop needs Python only if the VM was still starting.
        self.system.run('install -D /dev/null /run/nova-priority/starting/vm')
        self.system.run(f'{base.HOOK} vm stopped end -', _LOW_XML)
        self.system.run('test -e /run/nova-priority/hook/stopped-low.ok')
        self.assertEqual('', base.succeeded(self.verify()))

        self.system.run('cp -a /etc/nova/nova.conf /tmp')
        self.system.turn_mixing_on()
        self.system.start_low_vm()
        self.system.run(f'systemctl enable {base.AGENT}')
        self.assertNotIn('nova-priority: ', base.succeeded(self.upgrade()))
        calls = self.calls()
        self.assertTrue(
            {f'restart {base.AGENT}', f'try-restart {base.AGENT}'} & set(calls)
        )
        self.assertNotIn(f'stop {base.AGENT}', calls)
        self.system.run(f'test -e {_LINK} -a -x {base.HOOK}')

        self.system.run('mv /tmp/nova.conf /etc/nova; rm /run/libvirt/qemu/*')
        base.succeeded(self.remove())
        self.assertIn('reload libvirtd.service', self.calls())
        self.assertEqual('', self.system.run('python3 -c pass'))
        self.assertEqual(
            '',
            self.system.run(
                'find /etc/libvirt /usr/bin /usr/lib /usr/libexec '
                '-name "*nova?priority*" -o -name "*_prio_machine*"'
            ),
        )

    def test_only_the_daemon_that_runs_is_reloaded(self):
        self.system.run(
            'cd /run/fake/active; mv libvirtd.service virtqemud.service'
        )
        base.succeeded(self.install())
        self.assertEqual(
            ['reload virtqemud.service'],
            [call for call in self.calls() if call.startswith('reload')],
        )

    def test_takes_over_from_pip_in_usr_local(self):
        self.system.write("'/srv/my nova.conf'", base.MIXING)
        self.system.install_release_1_0_0(
            options="--config-file '/srv/my nova.conf'"
        )
        self.system.write('/var/lib/nova-priority/history', 'kept')
        self.system.start_low_vm()

        said = base.succeeded(self.install())
        self.assertIn(_PIP_UNINSTALL, said)
        self.assertTakenOver()
        self.assertIn('/usr/local/', self.system.nova_loads())
        self.assertEqual(
            f'nova-priority {base.VERSION}',
            self.system.run('/usr/bin/nova-priority --version'),
        )

        self.system.run(
            f'{_PIP_UNINSTALL} --yes --break-system-packages nova-priority'
        )
        self.assertIn(self.library_dir, self.system.nova_loads())
        self.assertRefused(self.remove(), 'Mixing is on')
        self.assertEqual('/srv/my nova.conf', self.hook_gets_config())
        self.assertEqual(
            'kept', self.system.run('cat /var/lib/nova-priority/history')
        )
        # The command still takes the stored paths for its own.
        self.system.run(
            'nova-priority --config-file /etc/nova/nova.conf install'
        )
        self.assertEqual('/etc/nova/nova.conf', self.hook_gets_config())

    def test_takes_over_from_a_virtualenv_and_keeps_edits(self):
        self.system.install_release_1_0_0('/opt/venv')
        edited = '/etc/systemd/system/low_prio_machine.slice'
        self.system.run(
            f"sed -i 's/^#export/export/' {base.HOOK}\n"
            f'echo MemoryHigh=1G >>{edited}'
        )
        hook = self.system.run(f'cat {base.HOOK}')

        said = base.words(base.succeeded(self.install()))
        self.assertNotIn(_PIP_UNINSTALL, said)
        saved = '/etc/libvirt/hooks/nova-priority.qemu.saved'
        self.assertIn(saved, said)
        self.assertEqual(hook, self.system.run(f'cat {saved}'))
        self.assertIn(edited, said)
        self.system.run(f'grep MemoryHigh {edited}; rm -r {edited} /opt/venv')
        self.assertTakenOver()
        self.assertEqual(
            '/srv/nova/nova.conf:/srv/nova/nova.conf.d',
            self.hook_gets_config(),
        )

    def test_removal_is_refused_while_the_host_needs_it(self):
        base.succeeded(self.install())
        self.system.start_low_vm()
        self.assertRefused(self.remove(), 'VMs are running (batch)')
        self.system.run('rm /run/libvirt/qemu/*; echo [ >>/etc/nova/nova.conf')
        self.assertRefused(self.remove(), 'Cannot read the configuration')

        own = '/etc/libvirt/hooks/qemu'
        self.system.write(own, f'#!/bin/sh\n{base.HOOK} "$@"\n', '755')
        self.assertRefused(self.remove(_FORCE), f'{own} calls')

    def test_the_slices_outlive_a_removal_until_the_next_install(self):
        base.succeeded(self.install())
        self.system.turn_mixing_on()
        self.system.start_low_vm()
        units = ' '.join(base.STATIC_UNITS)
        shipped = self.system.run(
            f'cd /lib/systemd/system; grep ^[^#] {units}'
        )

        base.succeeded(self.remove(_FORCE))
        self.assertEqual(
            shipped,
            self.system.run(f'cd /run/systemd/system; grep ^[^#] {units}'),
        )
        base.succeeded(self.install())
        self.assertEqual('', self.system.run('ls /run/systemd/system'))
        self.calls()

    def test_a_libvirt_without_hook_folders_gets_a_hook_of_its_own(self):
        # openEuler 22.03 has libvirt 6.2. Only the file's name is faked.
        self.system.run(
            'cd /usr/lib/*-linux-gnu; mv libvirt.so.0.*.* libvirt.so.0.6002.0'
        )
        base.succeeded(self.install())
        self.system.run(f'cmp {base.HOOK} /etc/libvirt/hooks/qemu')
        base.succeeded(self.remove())
        self.assertEqual(
            '', self.system.run('find /etc/libvirt -path "*/hooks/*"')
        )
        self.calls()
