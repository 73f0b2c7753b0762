"""``check`` fails, and names the cause, when nova-compute runs stock."""

from tests.hosts import base
from tests.hosts import readme

_PACKAGES = '/usr/lib/python3/dist-packages'
_VENV = f'{base.SCRATCH}/venv'
_CONFIG_FILES = (
    f'--config-file={base.NOVA_CONF} --config-file=/etc/nova/nova-compute.conf'
)
# A container as Docker makes one for Kolla: a scope, and a root of its own.
_CONTAINER = f"""\
image=$(mktemp -d -p {base.SCRATCH})
mount -t tmpfs -o mode=755 image $image
cd $image; mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work image root
for each in dev proc run sys; do mount --rbind /$each root/$each; done
cd root; pivot_root . mnt; umount --lazy /mnt
cp -p {base.NOVA_CONF} /etc/nova/container.conf
eval "$1"
exec setpriv --reuid=nova --regid=nova --clear-groups \\
    nova-compute --config-file /etc/nova/container.conf
"""


class SilentFailureTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.host.reset()
        self.host.configure(readme.settings())

    def _start_nova(self, command=None):
        if command:
            self.host.write(
                base.DROP_IN, f'[Service]\nExecStart=\nExecStart={command}\n'
            )
            self.host.run('systemctl daemon-reload')
        self.host.launch_nova()

    def assertFails(self, report, check, *words):
        self.assertEqual(2, report.exit_code, report)
        for word in words:
            self.assertIn(word, report.details(check, 'failure'), report)
        self.assertEqual('', report.details(check, 'success'))

    def test_pip_has_refused(self):
        self._start_nova()
        refused = self.host.attempt(
            f'python3 -m pip {base.PIP_INSTALL} {base.CHECKOUT}'
        )
        self.assertIn('externally-managed-environment', refused.stderr)
        # This is what pip's message advises.
        self.host.run(
            f'python3 -m venv --system-site-packages --without-pip {_VENV}\n'
            f'{_VENV}/bin/python -m pip {base.PIP_INSTALL} {base.CHECKOUT}'
        )
        self.assertFails(
            self.host.check(program=f'{_VENV}/bin/nova-priority'),
            'overrides',
            'runs stock Nova',
            '/usr/bin/python3',
            _VENV,
        )

    def test_interpreter_has_a_flag_that_hides_the_package(self):
        # Debian's -s hides a user's packages, as RPM hosts' hides /usr/local.
        user = f'PYTHONUSERBASE={base.SCRATCH}'
        self.host.run(
            f'{user} python3 -m pip {base.PIP_INSTALL} --user '
            f'--break-system-packages {base.CHECKOUT}\n'
            f'runuser -u nova -- env -C / {user} python3 -c '
            '"import nova_priority"\n'
            "sed '1s/$/ -s/' /usr/bin/nova-compute "
            f'>{base.SCRATCH}/nova-compute\n'
            f'chmod +x {base.SCRATCH}/nova-compute'
        )
        self._start_nova(
            f'env {user} {base.SCRATCH}/nova-compute {_CONFIG_FILES}'
        )
        self.assertFails(
            self.host.check(
                program=f'{user} {base.SCRATCH}/bin/nova-priority'
            ),
            'overrides',
            'runs stock Nova',
            'python3 -s',
            'the flag -s',
        )

    def test_new_virtualenv_lacks_the_package(self):
        # It gets Nova and its libraries, as after an upgrade by
        # OpenStack-Ansible.
        self.host.run(
            f'python3 -m venv --without-pip {_VENV}\n'
            f'ln -s {_PACKAGES}/* {_VENV}/lib/python3*/site-packages\n'
            f"sed '1c#!{_VENV}/bin/python3' /usr/bin/nova-compute "
            f'>{_VENV}/bin/nova-compute\n'
            f'chmod +x {_VENV}/bin/nova-compute'
        )
        self.host.install()
        self._start_nova(f'{_VENV}/bin/nova-compute {_CONFIG_FILES}')
        self.assertFails(
            self.host.check(),
            'overrides',
            'runs stock Nova',
            f'{_VENV}/bin/python3',
        )

    def test_not_restarted_after_the_install(self):
        self._start_nova()
        self.host.install()
        self.assertFails(
            self.host.check(), 'nova-compute', 'older than the package'
        )

    def test_reads_another_configuration_file(self):
        other = f'{base.SCRATCH}/nova-cpu.conf'
        self.host.install()
        self.host.write(other, self.host.stock_config)
        self._start_nova(
            f'/usr/bin/nova-compute {_CONFIG_FILES}'.replace(
                base.NOVA_CONF, other
            )
        )
        self.assertFails(
            self.host.check(), 'nova-compute', other, 'cpu_priority_mix_enable'
        )

    def _start_container(self, digit, changes):
        scope = f'docker-{digit * 64}.scope'
        self.addCleanup(self.host.run, f'systemctl kill -s KILL {scope}')
        self.host.write(f'{base.SCRATCH}/container', _CONTAINER)
        # Once stopped, it leaves the CPU to check.
        self.host.run(
            f'systemd-run --scope --unit={scope} unshare --mount sh -e '
            f"{base.SCRATCH}/container '{changes}' >/dev/null 2>&1 &\n"
            'until grep -q nova-compute /proc/$!/comm; do\n'
            '    kill -0 $!; sleep 1\n'
            'done; kill -STOP $!'
        )
        return f'container {digit * 12}'

    def test_only_one_of_two_images_has_the_package(self):
        self.host.install()
        whole = self._start_container('a', 'true')
        stock = self._start_container('b', f'rm -r {_PACKAGES}/nova_priority*')
        report = self.host.check()
        self.assertEqual(2, report.exit_code, report)
        self.assertRegex(
            report.details('overrides', 'failure'),
            f'^{stock} [^.]* runs stock Nova',
        )
        self.assertIn(whole, report.details('overrides', 'success'), report)
        self.assertRegex(
            report.details('nova-compute', 'success'),
            f'{whole} [^.]* reads /etc/nova/container.conf',
        )
