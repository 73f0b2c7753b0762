"""The disk limits on cgroup v2 under systemd, on a partition and on dm.

The VM stays paused, and ``dd`` in the slices does the I/O: twice emulated,
a guest would be too slow to fill any allowance.
"""

import os
import pathlib
import re
import struct
import time

import libvirt
from lxml import etree

from nova_priority import domain
from nova_priority.agent import status
from tests.nested import base
from tests.nested import test_agent
from tools.cloud import guest
from tools.cloud import waiting

ALLOWANCE = 1000000
FLOOR = ALLOWANCE // 20


def limits(device, group=base.CGROUPS / base.LOW_SLICE):
    """Return a cgroup's limits on reads and writes, or None."""
    number = os.stat(device).st_rdev
    found = re.search(
        rf'^{os.major(number)}:{os.minor(number)} rbps=(\d+) wbps=(\d+)',
        (group / 'io.max').read_text(),
        re.MULTILINE,
    )
    return found and (int(found[1]), int(found[2]))


class DiskTest(base.TestCase):
    def setUp(self):
        super().setUp()
        if not base.V2:
            self.skipTest('It needs cgroup v2. tests/e2e/test_disk.py has v1')
        image = self.directory / 'device'
        with image.open('wb') as file:
            # udev would take away partitions that no table has.
            file.seek(446)
            for start in (40960, 81920):
                file.write(struct.pack('<4xB3xII', 0x83, start, 40960))
            file.write(bytes(32) + b'\x55\xaa')
            file.truncate(64 << 20)
        base.run('modprobe', '-a', 'loop', 'dm-mod')
        self.device = base.run('losetup', '--find', '--show', '-P', image)
        self.addCleanup(base.run, 'losetup', '--detach', self.device)
        base.run('udevadm', 'settle')
        self.folder = self.directory / 'instances'
        self.folder.mkdir()
        base.run('mkfs.ext4', '-qb4096', f'{self.device}p1')
        base.run('mount', f'{self.device}p1', self.folder)
        self.addCleanup(base.run, 'umount', '--lazy', self.folder)
        table = f'0 40960 linear {self.device}p2 0'
        base.run('dmsetup', 'create', 'volume', '--table', table)
        self.addCleanup(base.run, 'dmsetup', 'remove', '--deferred', 'volume')
        self.volume = pathlib.Path('/dev/mapper/volume')

    def seconds_for(self, *operands):
        """Move two seconds' worth of the allowance as a low VM."""
        began = time.monotonic()
        base.run(
            *('systemd-run', '--scope', f'--slice={base.LOW_SLICE}'),
            *('dd', 'bs=65536', 'count=31', *operands),
        )
        return time.monotonic() - began

    def flood(self, unit, vm_slice, dd):
        base.run(
            *('systemd-run', f'--unit={unit}', f'--slice={vm_slice}'),
            *('sh', '-c', f'while dd bs=65536 count=300 {dd}; do :; done'),
        )
        self.addCleanup(base.run, 'systemctl', 'stop', unit, check=False)

    def announce(self, name, deadline):
        self.daemon.connection.lookupByName(name).setMetadata(
            libvirt.VIR_DOMAIN_METADATA_ELEMENT,
            domain.operation_notice('snapshot', deadline),
            'priority',
            domain.NAMESPACE,
            libvirt.VIR_DOMAIN_AFFECT_LIVE,
        )

    def test_budget_follows_demand_yields_and_is_undone(self):
        self.configure(
            disk_bandwidth=f'{self.folder}:1', relief_max_seconds=3600
        )
        self.start_agent()
        console = self.directory / 'console'
        xml = guest.domain_xml('low', self.volume, console, base.LOW)
        xml = xml.replace('<source file', '<source dev').replace(
            '<disk type="file"', '<disk type="block"'
        )
        self.define(etree.XML(xml)).createWithFlags(
            libvirt.VIR_DOMAIN_START_PAUSED
        )
        waiting.until(lambda: limits(self.device), 'the limits')
        self.assertEqual(1, test_agent.metric('low_disks'))
        self.assertEqual([], status.read().resources['disk'].missing)

        # The page cache is no way round them, and nor is a volume above.
        file = self.folder / 'file'
        written = self.seconds_for('if=/dev/zero', f'of={file}', 'conv=fsync')
        self.assertGreater(written, 1.5)
        read = f'if={self.volume} of=/dev/null iflag=direct'
        self.flood('low-reader', base.LOW_SLICE, read)
        waiting.until(
            lambda: limits(self.device)[0] > 0.9 * ALLOWANCE, 'all for reads'
        )
        began = time.monotonic()
        lent = test_agent.metric('disk_lent_bytes_total')
        waiting.until(
            lambda: (
                test_agent.metric('disk_lent_bytes_total')
                > lent + 5 * ALLOWANCE
            ),
            'reads',
        )
        self.assertGreater(time.monotonic() - began, 3.5)

        self.flood('high-reader', base.HIGH_SLICE, read)
        waiting.until(lambda: max(limits(self.device)) <= FLOOR, 'the floor')
        base.run('systemctl', 'daemon-reload')
        waiting.until(lambda: limits(self.device), 'the limits')

        # During one VM's job, the limits move to each of the other low VMs.
        self.boot('busy', base.LOW)
        other, busy = (
            next((base.CGROUPS / base.LOW_SLICE).glob(f'*{name}.scope'))
            for name in ('low', 'busy')
        )
        self.announce('busy', time.time() + 3600)
        waiting.until(lambda: limits(self.device, other), "a VM's own limits")
        self.assertBecomes(None, lambda: limits(self.device))
        self.assertIsNone(limits(self.device, busy))
        self.announce('busy', 0)
        waiting.until(lambda: limits(self.device), "the slice's limits")
        self.assertBecomes(None, lambda: limits(self.device, other))

        self.configure()
        base.run('kill', '-KILL', test_agent.unit_property('MainPID'))
        self.assertBecomes(None, lambda: limits(self.device))
