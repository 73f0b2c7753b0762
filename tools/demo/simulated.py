"""The demo's table from real Nova in one process, on Nova's fake libvirt."""

# First of all, because it sets up eventlet.
import nova.monkey_patch  # noqa: F401

# isort: split
import os
import sys
from typing import Any
import unittest

import fixtures
from lxml import etree
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.tests.functional.libvirt import base

from tools.demo import scenario

_DEDICATED, _SHARED = 0, 1


class Simulation(base.ServersTestBase):
    """Nova's fixtures work only inside a test case."""

    ADMIN_API = True
    ADDITIONAL_FILTERS = ['NUMATopologyFilter']
    microversion = '2.90'

    # On the class, because Nova clears a test case when it ends.
    domains: dict[scenario.Server, etree._Element] = {}

    def _setup_services(self) -> None:
        # The fixtures would look for it in a checkout of Nova.
        paste = os.path.join(sys.prefix, 'etc/nova/api-paste.ini')
        self.flags(group='wsgi', api_paste_config=paste)
        super()._setup_services()

    def runTest(self) -> None:
        self.flags(
            group='compute',
            cpu_dedicated_set=str(_DEDICATED),
            cpu_shared_set=str(_SHARED),
            cpu_priority_mix_enable=True,
        )
        self.flags(
            group='priority', low_inventory='fixed', low_allocation_ratio=2
        )
        self.start_compute(
            host_info=fakelibvirt.HostInfo(
                cpu_nodes=1, cpu_sockets=1, cpu_cores=2, cpu_threads=1
            )
        )
        # The fake forgets most of a domain's XML, so catch it on the way in.
        self._define = self.useFixture(
            fixtures.MockPatchObject(
                fakelibvirt.Connection,
                'defineXML',
                autospec=True,
                side_effect=fakelibvirt.Connection.defineXML,
            )
        ).mock
        for server in scenario.SERVERS:
            self.domains[server] = self._boot(server)

    def _boot(self, server: scenario.Server) -> etree._Element:
        flavor = self._create_flavor(
            vcpu=scenario.VCPUS.get(server.flavor, 1),
            memory_mb=32,
            extra_spec=scenario.FLAVORS[server.flavor],
        )
        body: dict[str, Any] = {
            'server': self._build_server(flavor_id=flavor, networks='none')
        }
        if server.hint:
            body['os:scheduler_hints'] = {'priority': server.hint}
        self._wait_for_state_change(
            self.api.post_server(body), 'ACTIVE', max_retries=240
        )
        _, xml = self._define.call_args.args
        return etree.fromstring(xml)


def main() -> int:
    print(
        'Booting the servers on real Nova with its own fake libvirt instead.\n'
        'No guest runs, so nothing is measured.',
        flush=True,
    )
    simulation = Simulation()
    result = unittest.TestResult()
    simulation.run(result)
    for _, trace in result.errors + result.failures:
        print(trace, file=sys.stderr)
    if not result.wasSuccessful():
        return 1
    print(f'\n{scenario.describe_host(_DEDICATED, _SHARED)}')
    print(scenario.placement_table(simulation.domains))
    return 0


if __name__ == '__main__':
    sys.exit(main())
