"""Lent CPUs, sold through real Placement to real guests."""

from tests.e2e import cloud
from tools.cloud import agent
from tools.cloud import api
from tools.cloud import waiting

CLASS = 'CUSTOM_LOW_PRIORITY_VCPU'
LENT = {**cloud.LOW, 'resources:VCPU': '0', f'resources:{CLASS}': '2'}


class SellingTestCase(cloud.TestCase):
    def setUp(self):
        super().setUp()
        self.both = {self.host1.layout.dedicated, self.host1.layout.shared}

    def boot_lent(self, status='ACTIVE'):
        """Boot a server with more vCPUs than a host has shared CPUs."""
        flavor = self.flavor(LENT, vcpus=2)
        server = self.api.create_server('lent', flavor, self.image)
        found = self.api.wait_for_server(server, status)
        if status == 'ERROR':
            self.assertIn('No valid host', found['fault']['message'])
        return server

    def restart(self, host, stock=False, **changes):
        self.addCleanup(host.restart_nova, self.api, host.layout)
        self.addCleanup(self.api.delete_servers)
        host.restart_nova(self.api, host.layout._replace(**changes), stock)


class SellingTest(SellingTestCase):
    def test_boot_then_a_forced_move_that_nova_refuses(self):
        server = self.boot_lent()
        self.assert_placed(server, '/low_prio_machine', self.both)
        pid = self.cloud.guest(server).pid
        url = f'{api.PLACEMENT}/allocations/{server}'

        def claims():
            held = self.api.request('GET', url)['allocations'].values()
            return sorted(sorted(each['resources']) for each in held)

        self.assertEqual([[CLASS], ['DISK_GB', 'MEMORY_MB']], claims())
        self.boot_lent('ERROR')

        body = {'host': 'host2', 'block_migration': True, 'force': True}
        self.api.request(
            'POST',
            f'{api.COMPUTE}/servers/{server}/action',
            headers={'OpenStack-API-Version': 'compute 2.67'},
            json={'os-migrateLive': body},
        )
        self.api.wait_for_server(server)
        self.assertEqual(pid, self.cloud.guest(server).pid)
        self.assertEqual([[CLASS], ['DISK_GB', 'MEMORY_MB']], claims())


class RestartTest(SellingTestCase):
    def test_server_leaves_a_host_that_has_lost_the_package(self):
        flavor = self.flavor({**LENT, f'resources:{CLASS}': '1'})
        server = self.api.create_server('lent', flavor, self.image)
        self.api.wait_for_server(server)
        self.restart(self.host1, stock=True)

        # Placement still has room for it there.
        refused = self.api.create_server('lent', flavor, self.image)
        self.api.wait_for_server(refused, 'ERROR')
        self.boot()

        self.restart(self.host2, mix=True, selling='fixed')
        self.api.live_migrate(server, 'host2')
        self.assert_placed(server, '/low_prio_machine', self.both)

    def test_forecast_of_a_real_agent_is_sold(self):
        self.restart(self.host1, selling='forecast')
        self.boot_lent('ERROR')

        layout = self.host1.layout
        daemon = agent.Agent(
            self.host1.sandbox,
            {
                'cpu_dedicated_set': layout.dedicated,
                'cpu_shared_set': layout.shared,
                'cpu_priority_mix_enable': True,
            },
            metrics_address='',
        )
        daemon.start()
        self.addCleanup(daemon.stop)
        url = f'{api.PLACEMENT}/resource_providers?resources={CLASS}:1'

        def is_on_sale():
            return self.api.request('GET', url)['resource_providers'] != []

        waiting.until(is_on_sale, 'the forecast to be reported')
        # A pinned VM without a history counts as busy.
        self.boot(cloud.HIGH)
        self.assertFalse(is_on_sale())
