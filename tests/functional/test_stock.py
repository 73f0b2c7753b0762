"""Compare a cloud with the package to one in a process that lacks it."""

import json
import os
import re
import subprocess
import sys
import tempfile

from nova import objects
from nova.objects import base as objects_base
from oslo_versionedobjects import fixture as objects_fixture

from tests.functional import base

# Set in the stock run, to the file that takes its results.
RESULTS = 'NOVA_PRIORITY_TEST_STOCK_RESULTS'

VOLATILE = re.compile(
    r'[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}'
    r'|(?<=creationTime>)[^<]+'
)

SERVERS = [
    (None, base.NO_HINT),
    (base.HIGH, base.NO_HINT),
    (base.DEDICATED, base.NO_HINT),
    (None, 'low'),
    ({'hw:numa_nodes': '1'}, base.NO_HINT),
    (base.LOW, base.NO_HINT),
]


class StockComparisonTest(base.CloudTestCase):
    def test_all_but_the_xml_of_priority_servers_is_as_on_stock(self):
        if RESULTS in os.environ:
            self.assertFalse(hasattr(objects.Instance, 'priority'))
            with open(os.environ[RESULTS], 'w') as results:
                json.dump(self.observe(mix=None), results)
            return
        ours, stock = self.observe(mix=True), self.observe_on_stock()
        self.assertEqual(sorted(stock), sorted(ours))
        for key in stock:
            self.assertEqual(stock[key], ours[key], key)

    def observe(self, mix):
        self.start_host('a', dedicated='0-5', shared='6-13', mix=mix)
        self.start_host('b', dedicated='0-7', shared='9-13', mix=mix)
        # The two are equal in all else, and a tie would be broken at random.
        self.boot(flavorRef=self.make_flavor(ram=64, vcpus=1), host='a')
        checker = objects_fixture.ObjectVersionChecker(
            objects_base.NovaObjectRegistry.obj_classes()
        )
        seen = {'fingerprint': checker._get_fingerprint('Instance')}
        for number, (extra_specs, hint) in enumerate(SERVERS):
            server = self.boot(extra_specs, hint)
            host = seen[f'host {number}'] = self.host_of(server)
            if hint is base.NO_HINT and extra_specs not in (
                base.HIGH,
                base.LOW,
            ):
                seen[f'xml {number}'] = self.stable_xml(server)
                self.live_migrate(server, 'b' if host == 'a' else 'a')
                seen[f'migrated xml {number}'] = self.stable_xml(server)
        for host in 'a', 'b':
            seen[f'inventory {host}'] = self.inventory(host)
            seen[f'used vcpus {host}'] = self.node(host).vcpus_used
        seen['providers'] = sorted(self.providers())
        seen['classes'] = self.ask_placement('/resource_classes')
        return seen

    def stable_xml(self, server):
        xml = self.guest(server).xml.replace(base.CONF.instances_path, '')
        return VOLATILE.sub('', xml)

    def observe_on_stock(self):
        with tempfile.NamedTemporaryFile('r') as results:
            env = {
                **os.environ,
                'NOVA_PRIORITY_AUTOLOAD': '0',
                'PYTHONPATH': '',  # where a patched Nova would be
                RESULTS: results.name,
            }
            run = subprocess.run(
                [sys.executable, '-m', 'testtools.run', self.id()],
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            self.assertEqual(0, run.returncode, run.stdout.decode())
            return json.load(results)
