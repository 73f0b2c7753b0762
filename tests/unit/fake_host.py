"""A host made of plain files, for layouts that the test machine lacks.

It accepts much that a kernel refuses. tests/e2e and tests/nested run the same
code on real cgroups and real systemd.
"""

import fcntl
import os
import pathlib
from unittest import mock

import fixtures

from nova_priority.host import partitions
from nova_priority.host import systemd
from nova_priority.host import writer

V1 = ('cpu,cpuacct', 'cpuset', 'blkio', 'net_cls,net_prio', 'pids')


class FakeHost(fixtures.Fixture):
    """
    :param mode: 'v1', 'v2' or 'hybrid'.
    :param systemd_version: None for a host without systemd.
    """

    def __init__(
        self, mode='v2', cpus=14, has_idle=True, systemd_version=None, v1=V1
    ):
        super().__init__()
        self.mode = mode
        self.cpus = f'0-{cpus - 1}'
        self.has_idle = has_idle
        self.systemd_version = systemd_version
        self.v1 = v1
        #: The arguments of each call to systemctl that changed something.
        self.systemctl_calls = []

    def _setUp(self):
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.top = self.root / 'sys/fs/cgroup'
        self._hierarchies = {}
        self.put('sys/devices/system/cpu/online', self.cpus)
        self.put('proc/self/mountinfo', '1 0 8:1 / / rw - ext4 /dev/sda rw')
        if self.mode == 'v2':
            self.mount('', 'cpuset cpu io memory pids', kind='cgroup2')
        else:
            for controllers in self.v1:
                self.mount(controllers, controllers)
            self.mount('systemd', 'name=systemd')
        if self.mode == 'hybrid':
            self.mount('unified', '', kind='cgroup2')
        if self.systemd_version:
            self._start_systemd()
        self._imitate_kernel()

    def put(self, path, text=''):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'{text}\n')
        return path

    def get(self, path):
        """Return the text of a file below /sys/fs/cgroup."""
        return (self.top / path).read_text().strip()

    def mount(self, name, controllers, kind='cgroup', subtree='/'):
        path = self.top / name
        self._hierarchies[path] = (kind, controllers)
        self.put(path / 'cgroup.procs')
        if kind == 'cgroup2':
            self.put(path / 'cgroup.controllers', controllers)
            self.put(path / 'cgroup.subtree_control')
        elif controllers == 'cpuset':
            self.put(path / 'cpuset.cpus', self.cpus)
            self.put(path / 'cpuset.mems', '0')
        point = str(path.relative_to(self.root)).replace(' ', r'\040')
        options = 'rw' if kind == 'cgroup2' else f'rw,{controllers}'
        with (self.root / 'proc/self/mountinfo').open('a') as table:
            table.write(
                f'30 1 0:26 {subtree} /{point} rw shared:9 - {kind} {kind} '
                f'{options}\n'
            )

    def partitions(self):
        return partitions.find(self.root)

    def add_vm(self, partition):
        """Add a VM's cgroup to a partition's directory name."""
        cpu = self.partitions().mounts.require('cpu').path
        (cpu / partition).mkdir(exist_ok=True)
        name = 'qemu-1-vm.libvirt-qemu'
        if partition.endswith('.slice'):
            name = r'machine-qemu\x2d1\x2dvm.scope'
        (cpu / partition / name).mkdir()

    def add_process(self, pid, command, cgroup, uid=64060, age=-60, **env):
        """Add a process. By default it is newer than a test's own files."""
        self.put('proc/uptime', '5000.00 1.00')
        ticks = (5000 - age) * os.sysconf('SC_CLK_TCK')
        ids = f'\t{uid}' * 4
        for name, text in {
            'cmdline': ''.join(f'{word}\0' for word in command.split()),
            'environ': ''.join(f'{key}={env[key]}\0' for key in env),
            'cgroup': f'0::{cgroup}\n',
            'status': f'Name:\tx\nUid:{ids}\nGid:{ids}\n',
            'stat': f'{pid} (a) b) S{" 0" * 18} {ticks} 0\n',
        }.items():
            self.put(f'proc/{pid}/{name}').write_text(text)

    def hold_lock(self, path):
        """Lock a file as a daemon does, and return it open."""
        lock = self.put(path).open()
        self.addCleanup(lock.close)
        fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def _imitate_kernel(self):
        real_mkdir, real_put = pathlib.Path.mkdir, writer.put

        def mkdir(path, *args, **kwargs):
            is_new = not path.exists()
            real_mkdir(path, *args, **kwargs)
            if is_new and path.parent in self._hierarchies:
                for name, text in self._files(path.parent).items():
                    (path / name).write_text(text)

        def put(path, value):
            if path.name == 'cgroup.subtree_control':
                value = path.read_text().strip() + value.replace('+', ' ')
            real_put(path, value)

        self.useFixture(fixtures.MockPatchObject(pathlib.Path, 'mkdir', mkdir))
        self.useFixture(fixtures.MockPatchObject(writer, 'put', put))

    def _files(self, hierarchy):
        kind, controllers = self._hierarchies[hierarchy]
        if controllers == 'cpuset':
            return {'cpuset.cpus': '', 'cpuset.mems': ''}
        if 'cpu' not in controllers.replace(',', ' ').split():
            return {}
        if kind == 'cgroup2':
            files = {'cpu.weight': '100'}
        else:
            files = {'cpu.shares': '1024', 'cpu.cfs_quota_us': '-1'}
        if self.has_idle:
            files['cpu.idle'] = '0'
        return files

    def _start_systemd(self):
        (self.root / 'run/systemd/system').mkdir(parents=True)
        self.put('run/dbus/system_bus_socket')
        self.put(
            'usr/share/dbus-1/system-services/org.freedesktop.machine1.service'
        )
        self.useFixture(fixtures.MockPatchObject(writer, 'run', self._run))
        self.useFixture(
            fixtures.MockPatchObject(systemd, '_CGROUPS', self.top)
        )
        systemd.version.cache_clear()
        self.addCleanup(systemd.version.cache_clear)
        # Calls are made at once, unless a test asks for the thread.
        at_once = mock.Mock(failure=None, add=lambda key, call: call())
        self.useFixture(fixtures.MockPatchObject(systemd, '_caller', at_once))

    def _run(self, command):
        verb, *arguments = command[1:]
        if verb == 'show':
            return f'Version={self.systemd_version}.4-1~deb12u1\n'
        self.systemctl_calls.append(' '.join(command[1:]))
        if verb == 'start':
            for hierarchy in self._hierarchies:
                for unit in arguments:
                    (hierarchy / unit).mkdir(exist_ok=True)
            return ''
        _, unit, assignment = arguments
        name, value = assignment.split('=')
        path = self.partitions().mounts.require('cpu').path / unit
        if name != 'CPUWeight':
            pass
        elif value == 'idle':
            if self.systemd_version < 252:
                raise writer.HostError('Failed to parse CPUWeight=idle')
        elif self.mode == 'v2':
            self.put(path / 'cpu.weight', value)
        else:
            self.put(path / 'cpu.shares', int(value) * 1024 // 100)
        return ''
