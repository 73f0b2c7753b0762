"""What each release of Nova must do for the sale of lent CPUs."""

import io

import fixtures
from nova.cmd import manage
from nova.scheduler.client import report

from tests.functional import base
from tests.functional import selling

CLASS = selling.CLASS


class SellingTest(selling.SellingTestCase):
    def test_worked_example(self):
        self.start_host('a', selling='fixed')
        self.assertEqual(
            {
                'total': 12,
                'reserved': 0,
                'allocation_ratio': 2,
                'min_unit': 1,
                'max_unit': 14,
                'step_size': 1,
            },
            self.inventory(selling.child('a'))[CLASS],
        )
        for _ in range(3):
            self.assert_floats(self.boot_lent(), base.LOW_PARTITION, '0-13')
        self.assertEqual(0, self.node('a').vcpus_used)
        self.assert_no_host(flavorRef=self.lent_flavor())

        self.api.post_server(self.request(min_count=8))
        self.assert_claims(
            {(selling.child('a'), CLASS): 24, ('a', 'VCPU'): 16}
        )
        self.wait_until(
            lambda: (
                len(self.api.get_servers(search_opts={'status': 'ACTIVE'}))
                == 11
            ),
            self.api.get_servers,
        )
        self.update_resources('a')
        self.assertEqual(16, self.node('a').vcpus_used)

    def test_claim_follows_each_move(self):
        self.start_host('a', selling='fixed')
        self.start_host('b', selling='fixed')
        server = self.boot_lent(host='a')

        self.live_migrate(server, 'b')
        self.assert_lent_on('b', server)

        self.act(server, 'migrate', status='VERIFY_RESIZE')
        self.act(server, 'confirmResize')
        self.assert_lent_on('a', server)

        self.resize_to(server, self.make_flavor())
        self.assert_claims({(selling.child('a'), CLASS): 8, ('b', 'VCPU'): 2})
        self.act(server, 'revertResize')
        self.assert_lent_on('a', server)

        self.resize_to(server, self.make_flavor())
        self.act(server, 'confirmResize')
        self.assert_claims({('b', 'VCPU'): 2})
        self.assert_floats(server, None, '12-13')

        self.resize_to(server, self.lent_flavor(4))
        self.assertEqual(0, self.node('a').vcpus_used)
        self.act(server, 'confirmResize')
        self.assert_lent_on('a', server, 4)

        self.act(server, 'shelve', status='SHELVED_OFFLOADED')
        self.assert_claims({})
        self.force_down('b')
        self.act(server, 'unshelve')
        self.assert_lent_on('a', server, 4)

        self.force_down('b', False)
        self.force_down('a')
        self.api.post_server_action(server, {'evacuate': {}})
        self.wait_until(lambda: self.host_of(server) == 'b', lambda: server)
        self.wait_for(server, 'ACTIVE')
        self.restart_host('a', selling='fixed')
        self.assert_lent_on('b', server, 4)

    def test_heal_allocations_then_delete_the_service(self):
        self.start_host('a', selling='fixed')
        server = self.boot_lent()
        whole = self.ask_placement(f'/allocations/{server}')['allocations']
        self.useFixture(fixtures.MonkeyPatch('sys.stdout', io.StringIO()))

        # With the option off, the provider goes once it seems to be unused.
        for option in 'fixed', 'off':
            self.placement_client.delete(f'/allocations/{server}')
            self.restart_host('a', selling=option)
            self.assert_claims({})
            self.assertEqual(0, manage.PlacementCommands().heal_allocations())
            healed = self.ask_placement(f'/allocations/{server}')
            self.assertEqual(
                {uuid: held['resources'] for uuid, held in whole.items()},
                {
                    uuid: held['resources']
                    for uuid, held in healed['allocations'].items()
                },
            )
        self.assertEqual(8, self.capacity('a'))

        self.delete(server)
        self.assert_claims({})
        self.assertEqual({'a', selling.child('a')}, set(self.providers()))
        (service,) = self.api.get_services('nova-compute', 'a')
        self.api.api_delete(f'/os-services/{service["id"]}')
        self.assertEqual({}, self.providers())

    def test_host_builds_on_although_its_provider_went_unanswered(self):
        self.start_host('a', selling='fixed')
        delete = report.SchedulerReportClient.delete

        def unanswered(*args, **kwargs):
            delete(*args, **kwargs)
            raise TimeoutError

        with fixtures.MockPatchObject(
            report.SchedulerReportClient, 'delete', unanswered
        ):
            self.restart_host('a', selling='off')
        self.assertEqual(['a'], list(self.providers()))
        self.boot()
