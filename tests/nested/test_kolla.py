"""Kolla's layout, made of mount namespaces, since no container engine is here.

libvirtd has a root of its own, with the host's processes, cgroups and /run.
The hook and Nova's folder of disks are in that root alone.
"""

import os
import pathlib
import shutil
import subprocess

import libvirt

from nova_priority.checks import protection
from nova_priority.host import enforcers
from nova_priority.host import hook_records
from nova_priority.host import libvirt_daemon
from tests.nested import base
from tests.nested import test_libvirt_hosts
from tools.cloud import guest
from tools.cloud import waiting

UNITS = (*test_libvirt_hosts.ModularTest.SOCKETS, 'libvirtd.service')
MACHINED = 'usr/share/dbus-1/system-services/org.freedesktop.machine1.service'

# $1 holds the image's own files, and $2 is its volume for /var/lib/nova.
_ENTER = """\
mount -t overlay -o "lowerdir=/,upperdir=$1/upper,workdir=$1/work" x "$1/root"
for each in dev proc run sys; do mount --rbind /$each "$1/root/$each"; done
mount --bind "$2" "$1/root/var/lib/nova"
cd "$1/root"
shift 2
pivot_root . mnt
umount --lazy /mnt
exec "$@"
"""


class KollaTest(test_libvirt_hosts.TestCase):
    def image(self, name):
        """Return the files that an image has beside the host's."""
        folder = self.directory / name
        folder.mkdir()
        base.run('mount', '-t', 'tmpfs', '-o', 'mode=755', 'x', folder)
        self.addCleanup(base.run, 'umount', '--lazy', folder)
        for part in ('upper', 'work', 'root'):
            (folder / part).mkdir()
        return folder / 'upper'

    def inside(self, image, *argv):
        enter = ['unshare', '--mount', 'sh', '-ec', _ENTER, 'sh']
        return [*enter, image.parent, self.volume, *argv]

    def start_libvirtd(self, image):
        # Kolla's is privileged, and so has no AppArmor profile.
        shutil.copy('/usr/sbin/libvirtd', image)
        (image / 'etc/libvirt/qemu.conf').write_text(
            'security_driver="none"\n'
        )
        self.addCleanup(self.daemon.restart)
        self.addCleanup(base.run, 'systemctl', 'start', *UNITS[:-1])
        base.run('systemctl', 'stop', *UNITS)
        process = subprocess.Popen(
            self.inside(image, '/libvirtd'),
            env={'PATH': '/usr/local/bin:/usr/sbin:/usr/bin'},
        )
        self.addCleanup(process.wait)
        self.addCleanup(process.terminate)
        self.daemon.connection.close()
        self.daemon.connection = waiting.until(self.connect, 'libvirtd')
        self.addCleanup(guest.remove_all, self.daemon.connection)

    def connect(self):
        try:
            return libvirt.open('qemu:///system')
        except libvirt.libvirtError:
            return None

    def test_hook_inside_and_check_and_agent_outside(self):
        self.volume = self.directory / 'volume'
        self.volume.mkdir()
        image = self.image('libvirt')
        self.install(image)
        # Only the bus can tell the hook that the host has machined.
        (image / MACHINED).parent.mkdir(parents=True)
        os.mknod(image / MACHINED, 0o20000)
        self.start_libvirtd(image)
        self.wait_for_self_test()

        (self.volume / 'disk').write_bytes(guest.image(busy=True))
        inside = pathlib.Path('/var/lib/nova')
        xml = guest.domain_xml(
            'low', inside / 'disk', inside / 'log', base.LOW
        )
        self.daemon.connection.createXML(xml, libvirt.VIR_DOMAIN_START_PAUSED)
        # What systemd was not told, it undoes now.
        base.run('systemctl', 'daemon-reload')
        self.assertEqual(base.PROTECTED, base.weights())

        self.assertFalse(base.HOOK.exists())
        self.assert_hook('success', 'started of low')
        self.assert_check(protection.low_partition, 'success')
        self.assert_check(protection.raised_weights, 'success')

        # The agent, outside, repairs what the hook set from inside.
        (base.CPU / base.LOW_SLICE / 'cpu.idle').write_text('0')
        base.run(base.BIN / 'nova-priority-agent', '--once')
        self.addCleanup(
            base.run, base.BIN / 'nova-priority-agent', '--release'
        )
        self.assertEqual(base.PROTECTED, base.weights())
        seen = base.run(
            *self.inside(self.image('nova'), 'runuser', '-u', 'nova', '--'),
            *(base.BIN / 'python', '-c'),
            'import nova_priority.host.enforcers as e; print(e.find())',
        )
        self.assertIn(enforcers.PARTITION, seen)

        # A systemctl that skips its commands in spite of our environment.
        daemon = libvirt_daemon.find()
        skipper = daemon.root() / 'usr/local/bin/systemctl'
        skipper.write_text('#!/bin/sh\nexec env -i /usr/bin/systemctl "$@"\n')
        skipper.chmod(0o755)
        base.run('kill', '-HUP', str(daemon.pid))
        waiting.until(lambda: hook_records.read(daemon.host).failures, 'it')
        self.assert_hook('failure', f'skips its.*kill -HUP {daemon.pid}')
