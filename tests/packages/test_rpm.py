"""The RPM, which Debian's rpm installs in a Debian system.

The macros for systemd are those of tools/packaging/rpm/debian.macros.
"""

import configparser

import testtools

from tests.packages import base
from tests.packages import lifecycle

_NAMES = ('nova-priority-host', 'python3-nova-priority')
_POLICY = '/sys/fs/selinux/policy'
# It is a fake, as is SELinux: this machine's kernel has none.
_SEMODULE = f"""\
#!/bin/sh
[ -e {base.HOOK} ] || echo "$* without the hook" >>/run/fake/semodule
[ "$1" != --install ] || grep -ao nova_priority_module_t "$2" >>{_POLICY}
"""
_REFUSAL = '#!/bin/sh\necho Failed to resolve >&2\nexit 1\n'


class RpmTest(lifecycle.Tests, testtools.TestCase):
    kind = 'rpm'
    library_dir = '/usr/lib/python3.11/dist-packages'

    def setUp(self):
        super().setUp()
        # Debian's Python reads this folder in place of site-packages.
        self.system.run(
            'cd /usr/lib/python3.11; mv dist-packages site-packages\n'
            'ln -s site-packages dist-packages'
        )
        self.system.write(
            '/usr/lib/systemd/system-preset/99-default.preset', 'disable *\n'
        )

    def _rpm(self, *arguments, variable=''):
        return self.system.attempt_outside(
            *('sh', '-c', f'{variable} rpm --root "$PWD/root" --nodeps "$@"'),
            *('sh', *arguments),
        )

    def install(self):
        return self._rpm('--install', *base.build('rpm'))

    def upgrade(self):
        return self._rpm('--reinstall', *base.build('rpm'))

    def verify(self):
        return self._rpm('--verify', 'nova-priority-host')

    def remove(self, variable=''):
        return self._rpm('--erase', *_NAMES, variable=variable)

    def _enforce(self, policy, semodule):
        self.system.write('/sys/fs/selinux/enforce', '1')
        self.system.write(_POLICY, policy)
        self.system.write('/usr/sbin/semodule', semodule, '755')

    def test_the_preset_decides_whether_the_agent_is_enabled(self):
        base.succeeded(self.install())
        calls = self.calls()
        self.assertIn(f'preset {base.AGENT}', calls)
        self.assertNotIn(f'start {base.AGENT}', calls)

    def test_the_selinux_module_comes_before_the_hook_and_goes_after(self):
        self._enforce('virtqemud_t virt_hook_t ', _SEMODULE)
        base.succeeded(self.install())
        self.system.run(f'test -x {base.HOOK}')
        base.succeeded(self.remove())
        self.assertEqual(
            '--install /usr/share/selinux/packages/nova_priority.pp without '
            'the hook\n--remove nova_priority without the hook',
            self.system.run('cat /run/fake/semodule'),
        )

    def test_no_hook_arrives_that_selinux_would_block(self):
        self._enforce('virtqemud_t virt_hook_t ', _REFUSAL)
        done = self.install()
        self.assertNotEqual(0, done.returncode)
        self.assertIn('Failed to resolve', base.words(done.stdout))
        self.assertFalse(self.system.exists('/etc/libvirt/hooks/*.d'))

    def test_a_policy_that_needs_no_module_may_refuse_it(self):
        self._enforce('virtd_t', _REFUSAL)
        base.succeeded(self.install())
        self.system.run(f'test -x {base.HOOK}')


class ContentsTest(testtools.TestCase):
    def _query(self, name, option):
        (package,) = (
            path for path in base.build('rpm') if path.name.startswith(name)
        )
        lines = base.output('rpm', '-qp', option, package).splitlines()
        return {line.removesuffix('.gz') for line in lines}

    def test_files(self):
        self.assertEqual(
            {
                '/etc/libvirt/hooks',
                '/etc/libvirt/hooks/daemon.d',
                '/etc/libvirt/hooks/daemon.d/nova-priority',
                '/etc/libvirt/hooks/qemu.d',
                base.HOOK,
                '/usr/bin/nova-priority-agent',
                '/usr/bin/nova-priority-hook',
                '/usr/libexec/nova-priority',
                '/usr/libexec/nova-priority/check-removal',
                '/usr/share/man/man8/nova-priority-agent.8',
                '/usr/share/man/man8/nova-priority-hook.8',
                *(
                    f'/usr/lib/systemd/system/{unit}'
                    for unit in [base.AGENT, *base.STATIC_UNITS]
                ),
            },
            self._query('nova-priority-host', '--list'),
        )
        wanted = {
            '/usr/bin/nova-priority',
            '/usr/lib/python3.11/site-packages/nova_priority.pth',
            '/usr/lib/python3.11/site-packages/nova_priority.start',
            '/usr/share/man/man8/nova-priority.8',
        }
        self.assertEqual(set(), wanted - self._query('python3', '--list'))

    def test_dependencies(self):
        self.assertIn(
            f'python3-nova-priority = {base.VERSION}-1',
            self._query('nova-priority-host', '--requires'),
        )
        needs = self._query('python3', '--requires')
        self.assertIn('python(abi) = 3.11', needs)
        names = {each.split()[0] for each in needs}
        setup = configparser.ConfigParser()
        setup.read(base.CHECKOUT / 'setup.cfg')
        for library in setup['options']['install_requires'].split():
            name = library.partition('>')[0].replace('.', '-')
            self.assertIn(f'python3-{name}', names)
