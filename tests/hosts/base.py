"""The base of the tests that ``python -m tools.debian_host`` runs.

They run outside, and use the compute host through ssh as an operator would.
"""

import io
import json
import os
import pathlib
import shlex
import subprocess
import tarfile
import tempfile
import unittest

import testtools

from tests.hosts import readme
from tools.cloud import api
from tools.cloud import sandbox
from tools.cloud import waiting
from tools.debian_host import rig
from tools.nested import vm

PACKAGES = ('python3-nova-priority', 'nova-priority-host')
NOVA_CONF = '/etc/nova/nova.conf'
DROP_IN = '/etc/systemd/system/nova-compute.service.d/test.conf'
#: Where the host has the checkout, with the packages in dist/.
CHECKOUT = '/root/nova-priority'
#: Whatever else a test puts on the host.
SCRATCH = '/opt/test'
LENT_PROVIDER = f'{vm.NAME}_LOW_PRIORITY_VCPU'
#: The host has no index to ask, but has all that the package needs.
PIP_INSTALL = 'install --no-index --no-deps --no-build-isolation'

# Only a hang takes this long, even on a busy machine.
_PATIENCE = 1800
_RESET = f"""
systemctl stop nova-compute
for name in $(virsh list --name); do virsh destroy $name; done
systemctl disable --now nova-priority-agent || true
NOVA_PRIORITY_FORCE_REMOVAL=1 dpkg --purge {' '.join(reversed(PACKAGES))}
rm -rf {DROP_IN} {SCRATCH} /var/lib/nova-priority* /run/nova-priority \\
    /usr/local/bin/nova-priority* /usr/local/lib/python3*/*/nova_priority* \\
    /etc/libvirt/hooks/*.d/nova-priority \\
    /etc/systemd/system/nova-priority-* /etc/systemd/system/*_prio_* \\
    /run/systemd/system/nova-priority-* /run/systemd/system/*_prio_* \\
    /run/systemd/system.control/*.slice.d
systemctl stop '*_prio_machine.slice' machine.slice
systemctl daemon-reload
systemctl reset-failed
systemctl try-reload-or-restart libvirtd
mkdir {SCRATCH}
"""


def _run(argv, script, check, input):
    done = subprocess.run(
        argv, input=input, capture_output=True, text=True, timeout=_PATIENCE
    )
    if check and done.returncode:
        raise AssertionError(
            f'{script}\nexited with {done.returncode}:\n'
            f'{done.stdout}{done.stderr}'
        )
    return done


def until(condition, what):
    return waiting.until(condition, what, timeout=_PATIENCE, interval=5)


class Report:
    """What ``nova-priority check -f json`` has printed."""

    def __init__(self, done):
        self.exit_code = done.returncode
        self._text = done.stdout + done.stderr
        try:
            self.rows = json.loads(done.stdout)
        except ValueError:
            raise AssertionError(f'This is not JSON: {self}') from None

    def __str__(self):
        return self._text

    def details(self, check, result):
        """Return the words of a check's rows that have this result."""
        return ' '.join(
            row['details']
            for row in self.rows
            if (row['check'], row['result']) == (check, result)
        )


class Host:
    """The compute host."""

    def __init__(self, description):
        self.machine = vm.Machine(pathlib.Path(description.machine))
        self.stock_config = description.stock_config

    def attempt(self, script, check=False, input=''):
        """Run a shell script up to its first failure."""
        argv = self.machine.ssh(f'set -e\n{script}')
        return _run(argv, script, check, input)

    def run(self, script, input=''):
        """Return the output of a shell script that must succeed."""
        return self.attempt(script, check=True, input=input).stdout.strip()

    def read(self, path):
        return self.attempt(f'cat {path}', check=True).stdout

    def write(self, path, text):
        self.run(f'mkdir -p $(dirname {path}); cat >{path}', input=text)

    def configure(self, settings=''):
        self.write(NOVA_CONF, self.stock_config + settings)

    def reset(self):
        """Leave nothing of ours, and nova-compute stopped."""
        self.run(_RESET)
        self.configure()

    def send_source(self, target, revision=None):
        """Copy a commit, or else the working tree with its packages."""
        with tempfile.TemporaryDirectory() as folder:
            if revision:
                command = ['git', 'archive', revision]
            else:
                command = [
                    *('sh', '-ec'),
                    'tar -c dist/*.deb $(git ls-files "*.*" LICENSE Makefile '
                    'etc ":!tests" ":!doc")',
                ]
            archive = subprocess.check_output(command, cwd=sandbox.REPOSITORY)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter='data')
            os.chmod(folder, 0o755)
            self.machine.send(pathlib.Path(folder), target)

    def install(self):
        """Run the README's first commands, and return all that they say."""
        done = self.attempt(
            f'cd {CHECKOUT}\n{readme.install()}', check=True, input='y\n'
        )
        return done.stdout + done.stderr

    def versions(self):
        """Return the version of each of our packages that is installed."""
        rows = self.attempt(
            "dpkg-query -Wf '${db:Status-Status} ${Package} ${Version}\\n' "
            + ' '.join(PACKAGES)
        ).stdout.splitlines()
        return dict(
            row.split()[1:] for row in rows if row.startswith('installed')
        )

    def unit(self, name, field):
        return self.run(f'systemctl show --value --property={field} {name}')

    def launch_nova(self):
        """Start nova-compute, but do not wait a minute for its imports."""
        self.run(
            'systemctl start --no-block nova-compute\n'
            'until pid=$(systemctl show --value -p MainPID nova-compute) &&\n'
            '    readlink /proc/$pid/exe | grep -q python; do sleep 1; done'
        )

    def check(self, options='', program='nova-priority'):
        return Report(self.attempt(f'{program} check {options} -f json'))

    def pid(self, domain):
        """Return QEMU's process id, once libvirt says that it has the VM."""
        return int(
            self.run(
                f'virsh domid {domain} | grep -q [0-9]\n'
                f'pid=$(cat /run/libvirt/qemu/{domain}.pid)\n'
                'kill -0 $pid; echo $pid'
            )
        )

    def slice_of(self, domain):
        """Return the VM's slice, with its weight or 'idle'."""
        name, idle, weight = self.run(
            f'pid=$(cat /run/libvirt/qemu/{domain}.pid)\n'
            'name=$(cut -d/ -f2 /proc/$pid/cgroup); echo $name\n'
            'cat /sys/fs/cgroup/$name/cpu.idle /sys/fs/cgroup/$name/cpu.weight'
        ).split()
        return name, 'idle' if idle == '1' else int(weight)


class Controller:
    """The machine with Nova's API, and the admin's client."""

    def __init__(self, description):
        self._command = description.controller

    def attempt(self, script, check=False):
        return _run([*self._command, 'sh', '-ec', script], script, check, '')

    def run(self, script):
        return self.attempt(script, check=True).stdout.strip()

    def openstack(self, arguments):
        return json.loads(self.run(f'openstack {arguments} -f json'))

    def lent_providers(self):
        # Without a catalogue, this plug-in would ask Nova.
        return self.openstack(
            f'--os-endpoint {api.PLACEMENT} resource provider list '
            f'--name {LENT_PROVIDER}'
        )

    def wait_for_sale(self):
        """Wait until the scheduler can find the host and its lent CPUs."""
        until(self.lent_providers, 'the lent CPUs')
        self.run('nova-manage cell_v2 discover_hosts')

    def boot(self, script):
        """Run the README's ``openstack`` commands.

        The cloud has no Neutron agent, so its servers have no network.
        """
        self.run(
            script.replace('--image IMAGE', f'--image {rig.IMAGE}').replace(
                '--network NET', '--nic none'
            )
        )

    def domain(self, server):
        """Wait until a server runs, and return the name of its domain."""

        def built():
            found = self.openstack(f'server show {shlex.quote(server)}')
            if found['status'] == 'ERROR':
                raise AssertionError(f'{server} failed: {found.get("fault")}')
            return found['status'] == 'ACTIVE' and found

        return until(built, server)['OS-EXT-SRV-ATTR:instance_name']

    def delete_all(self):
        """Delete the servers and the flavors."""
        self.run(
            'openstack server list -f value -c ID |\n'
            '    xargs -r openstack server delete\n'
            'openstack flavor list -f value -c ID |\n'
            '    xargs -r openstack flavor delete'
        )
        until(lambda: not self.openstack('server list'), 'the servers to go')


class TestCase(testtools.TestCase):
    @classmethod
    def setUpClass(cls):
        if rig.VARIABLE not in os.environ:
            raise unittest.SkipTest('Run this with: make test-hosts')
        description = rig.Rig.load(pathlib.Path(os.environ[rig.VARIABLE]))
        cls.host = Host(description)
        cls.controller = Controller(description)
        cls.host.send_source(CHECKOUT)

    def setUp(self):
        super().setUp()
        self.addOnException(self._explain)

    def _explain(self, exc_info):
        logs = self.host.attempt(
            'journalctl --lines=40 --output=short-monotonic\n'
            'tail --lines=20 /var/log/nova/nova-compute.log'
        )
        self.addDetail('host', testtools.content.text_content(logs.stdout))

    def assertHeldBack(self, domain):
        self.assertEqual(
            ('low_prio_machine.slice', 'idle'), self.host.slice_of(domain)
        )
