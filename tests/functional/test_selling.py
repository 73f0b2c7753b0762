"""The sale of lent CPUs, beyond what ``core`` runs on each release."""

import itertools
import re
import time
import types

import fixtures
from nova import exception
from nova.scheduler.client import report

from nova_priority import inventory
from nova_priority.host import promise
from tests import command
from tests.functional import base
from tests.functional import selling
from tests.functional import test_scheduler

CLASS = selling.CLASS
KEY = f'resources:{CLASS}'


def without(key, specs):
    return {name: value for name, value in specs.items() if name != key}


class RefusalTest(selling.SellingTestCase):
    def test_create_and_resize(self):
        self.start_host('a', selling='fixed')
        server = self.boot()
        good = selling.lent(2)
        for specs, fix in (
            (without('hw:cpu_priority', good), 'Set hw:cpu_priority=low'),
            ({**good, KEY: '1'}, f'Set {KEY}=2'),
            (without('resources:VCPU', good), 'Set resources:VCPU=0'),
            ({**without(KEY, good), f'resources1:{CLASS}': '2'}, 'numbered'),
            ({**good, 'hw:numa_nodes': '1'}, 'Remove hw:numa_nodes'),
            ({**good, 'hw:mem_page_size': 'small'}, 'hw:mem_page_size'),
        ):
            body = self.request(specs)
            self.assert_refused(400, [fix], self.api.post_server, body)
            self.assert_refused(
                400,
                [fix],
                self.api.post_server_action,
                server,
                {'resize': {'flavorRef': body['server']['flavorRef']}},
            )
        body = self.request(good, imageRef=self.make_image(hw_numa_nodes='1'))
        self.assert_refused(400, ['hw_numa_nodes'], self.api.post_server, body)
        self.assert_claims({('a', 'VCPU'): 2})

    def test_server_set_keeps_the_server_low(self):
        self.patch_return('nova_priority.manage.startup.start_nova', None)
        self.start_host('a', selling='fixed')
        server = self.boot(without('hw:cpu_priority', selling.lent(2)), 'low')
        result = command.run('server', 'set', server, '--no-priority')
        self.assertEqual(1, result.code)
        self.assertIn('only a low one may use lent CPUs', result.err)
        self.assertEqual('low', self.instance(server).priority)

    def test_forced_moves_leave_the_server_unharmed(self):
        self.start_host('a', selling='fixed')
        self.start_host('b', selling='fixed')
        server = self.boot_lent(host='a')
        forced = {'host': 'b', 'force': True}

        # At this version the API can force a move, and waits for the answer.
        self.api.microversion = '2.30'
        self.assert_refused(
            400,
            ['move cannot be forced'],
            self.api.post_server_action,
            server,
            {'os-migrateLive': {**forced, 'block_migration': 'auto'}},
        )
        self.wait_for(server, 'ACTIVE')
        self.assert_lent_on('a', server)

        self.api.force_down_service('a', 'nova-compute', True)
        # Nova's fixture turns the cast into a call, which then may fail.
        self.api.api_post(
            f'/servers/{server}/action',
            {'evacuate': forced},
            check_response_status=[200, 500],
        )
        self.assertIn('move cannot be forced', self.stdlog.logger.output)
        self.wait_until(
            lambda: not self.instance(server).task_state, lambda: server
        )
        self.assert_lent_on('a', server)
        self.assertEqual('active', self.instance(server).vm_state)


class HostTest(selling.SellingTestCase):
    def test_flavors_of_the_plan_boot(self):
        self.start_host('a', selling='fixed')
        line = 'plan --cpus 14 --dedicated 12 --allocation-ratio 8 -f json'
        commands = command.run(*line.split()).json['flavors']
        for text in commands.split('openstack flavor create')[1:]:
            specs = dict(re.findall(r'--property (\S+)=(\S+)', text))
            vcpus = int(re.search(r'--vcpus (\d+)', text)[1])
            self.boot(flavorRef=self.make_flavor(specs, vcpus))
        self.assert_claims(
            {
                ('a', 'PCPU'): 8,
                ('a', 'VCPU'): 2,
                (selling.child('a'), CLASS): 8,
            }
        )

    def test_host_that_lends_nothing_sells_nothing(self):
        self.start_host('a', mix=False, selling='fixed')
        self.assertEqual(['a'], list(self.providers()))
        self.assertIn('low_inventory has no effect', self.stdlog.logger.output)

    def test_isolated_cpus_are_not_sold(self):
        self.isolated.return_value = frozenset(range(4))
        self.start_host('a', selling='FIXED')
        found = self.inventory(selling.child('a'))[CLASS]
        self.assertEqual((8, 10), (found['total'], found['max_unit']))

    def test_bad_ratio_is_named(self):
        self.flags(group='priority', low_allocation_ratio='nan')
        error = self.assertRaises(
            exception.InvalidConfiguration, self.start_host
        )
        self.assertIn('low_allocation_ratio', str(error))

    def test_servers_can_leave_a_host_that_has_shrunk(self):
        self.start_host('a', selling='fixed')
        server = self.boot_lent(13)
        self.restart_host('a', dedicated='10-11', selling='fixed')
        self.assertEqual(13, self.capacity('a'))
        self.boot()
        self.start_host('b', selling='fixed')
        self.act(server, 'migrate', status='VERIFY_RESIZE')
        # The migration holds the claim now, and a revert needs it back.
        self.update_resources('a')
        self.assertEqual(13, self.capacity('a'))
        self.act(server, 'confirmResize')
        self.assert_claims({('a', 'VCPU'): 2, (selling.child('b'), CLASS): 13})
        self.update_resources('a')
        self.assertEqual(4, self.capacity('a'))

    def test_resize_on_one_host(self):
        self.flags(allow_resize_to_same_host=True)
        self.start_host('a', selling='fixed')
        server = self.boot_lent(4)
        self.resize_to(server, self.lent_flavor(8))
        self.act(server, 'confirmResize')
        self.assert_lent_on('a', server)
        self.assertEqual(0, self.node('a').vcpus_used)


class WayOutTest(selling.SellingTestCase):
    def test_host_that_has_lost_the_package(self):
        self.start_host('a', selling='fixed')
        first, second = self.boot_lent(), self.boot_lent()
        self.restart_as_stock('a')

        self.assertEqual(24, self.capacity('a'))
        self.boot()
        flavor = self.lent_flavor()
        self.assert_no_host(flavorRef=flavor)
        self.assert_no_host(flavorRef=flavor, availability_zone='nova:a')
        self.act(first, 'rebuild', {'imageRef': self.make_image()})

        self.start_host('b', selling='fixed')
        self.live_migrate(first, 'b')
        self.resize_to(second, self.make_flavor())
        self.act(second, 'confirmResize')
        self.assert_claims(
            {
                ('a', 'VCPU'): 2,
                ('b', 'VCPU'): 2,
                (selling.child('b'), CLASS): 8,
            }
        )

    def test_turning_the_option_off(self):
        self.start_host('a', selling='fixed')
        large, small = self.boot_lent(9), self.boot_lent(2)
        self.restart_host('a', selling='off')
        self.assertEqual(11, self.capacity('a'))

        # Until the next report, Placement has room where that server was.
        self.delete(small)
        self.assert_claims({(selling.child('a'), CLASS): 9})
        self.assert_no_host(flavorRef=self.lent_flavor(1))

        self.update_resources('a')
        self.assertEqual(9, self.capacity('a'))
        self.start_host('b', selling='fixed')
        self.live_migrate(large, 'b')
        self.assert_lent_on('b', large, 9)

        self.update_resources('a')
        self.assertNotIn(selling.child('a'), self.providers())
        self.boot(host='a')


class ForecastTest(selling.SellingTestCase):
    def skip_ahead(self, module, seconds):
        clock = types.SimpleNamespace(
            monotonic=lambda: time.monotonic() + seconds
        )
        self.useFixture(
            fixtures.MonkeyPatch(f'nova_priority.{module}.time', clock)
        )

    def assert_next_capacity(self, expected):
        self.update_resources('a')
        self.assertEqual(expected, self.capacity('a'))

    def test_offer_falls_at_once_and_rises_hourly(self):
        self.start_host('a', selling='forecast')
        self.assertEqual(0, self.capacity('a'))
        self.assert_no_host(flavorRef=self.lent_flavor(1))

        self.forecast(10)
        self.assert_next_capacity(20)
        self.assertEqual(
            2, self.inventory(selling.child('a'))[CLASS]['reserved']
        )

        # The agent knows nothing of this VM yet, and no report has run.
        self.boot(base.HIGH)
        self.assertEqual(16, self.capacity('a'))

        self.forecast(9, pinned=2)
        self.assert_next_capacity(16)
        self.skip_ahead('overrides.seller', inventory.RAISE_SECONDS)
        self.assert_next_capacity(18)

    def test_oversold_host_builds_others_and_lets_its_servers_go(self):
        self.forecast(12)
        self.start_host('a', selling='forecast')
        server = self.boot_lent(9)
        leaving = self.boot_lent(2)
        self.forecast(1)
        self.assert_next_capacity(11)
        self.delete(leaving)
        self.assert_claims({(selling.child('a'), CLASS): 9})
        self.assert_no_host(flavorRef=self.lent_flavor(1))
        self.assert_next_capacity(9)

        self.forecast(12)
        self.skip_ahead('host.promise', promise.STALE_SECONDS + 1)
        self.skip_ahead('overrides.seller', inventory.RAISE_SECONDS)
        self.restart_host('a', selling='forecast')
        self.assertEqual(9, self.capacity('a'))
        self.assertIn('no recent forecast', self.stdlog.logger.output)
        self.delete(self.boot())

        self.start_host('b', selling='fixed')
        self.live_migrate(server, 'b')
        self.assert_lent_on('b', server, 9)
        self.assert_next_capacity(0)


class BuildsTest(selling.SellingTestCase):
    def before_each_write(self, action):
        """Run something between our reading of the provider and our write."""
        put = report.SchedulerReportClient.put

        def watched(client, url, data, **kwargs):
            if CLASS in (data or {}).get('inventories', ()):
                action()
            return put(client, url, data, **kwargs)

        self.stub_out(
            'nova.scheduler.client.report.SchedulerReportClient.put', watched
        )

    def claim(self, vcpus):
        """Claim lent vCPUs as a scheduler does."""
        uuid = self.providers()[selling.child('a')]
        body = {
            'allocations': {uuid: {'resources': {CLASS: vcpus}}},
            'project_id': 'another',
            'user_id': 'another',
        }
        answer = self.placement_client.put(
            f'/allocations/{uuid}', body, version='1.12'
        )
        self.assertEqual(204, answer.status, answer.body)

    def test_concurrent_builds_while_each_claim_changes_the_inventory(self):
        self.useFixture(
            fixtures.MockPatchObject(inventory, 'RAISE_SECONDS', 0)
        )
        lendable = itertools.cycle([12, 10, 11])
        self.stub_out(
            'nova_priority.host.promise.read',
            lambda: promise.Promise(12, next(lendable), 0),
        )
        self.start_host('a', selling='forecast')
        writes = []
        self.before_each_write(lambda: writes.append(time.sleep(0.05)))
        bodies = [self.request(selling.lent(2)), self.request()] * 6
        servers = [self.api.post_server(body)['id'] for body in bodies]
        for server in servers:
            self.wait_for(server, 'ACTIVE')
        self.assert_claims(
            {(selling.child('a'), CLASS): 12, ('a', 'VCPU'): 12}
        )
        self.assertGreaterEqual(len(writes), len(servers) // 2)

    def test_build_outlasts_endless_conflicts_and_errors(self):
        self.forecast(12)
        self.start_host('a', selling='forecast')
        self.forecast(9)
        self.before_each_write(lambda: self.claim(1))
        self.boot_lent()
        self.assertIn('Placement answered 409', self.stdlog.logger.output)

        self.before_each_write(lambda: 1 / 0)
        self.boot()
        self.assertIn('ZeroDivisionError', self.stdlog.logger.output)

    def test_sale_during_a_cut_is_covered(self):
        self.forecast(12)
        self.start_host('a', selling='forecast')
        sales = [13]
        self.before_each_write(lambda: sales and self.claim(sales.pop()))
        self.forecast(1)
        self.update_resources('a')
        self.assertEqual(13, self.capacity('a'))


class WeigherTest(selling.SellingTestCase, test_scheduler.SchedulerTestCase):
    WEIGHERS = ['nova_priority.scheduler.weights.PriorityWeigher']

    def test_most_left_to_sell_wins_also_within_one_request(self):
        self.start_host('a', selling='fixed')
        self.start_host('b', dedicated='4-11', selling='fixed')
        # Nova's own weighers now prefer b.
        self.fill_half('a')
        self.assertEqual('a', self.host_of(self.boot_lent(12)))

        # That leaves 12 on a, and 16 on b.
        body = self.request(flavorRef=self.lent_flavor(8), min_count=2)
        self.api.post_server(body)
        self.assert_claims(
            {
                ('a', 'VCPU'): 1,
                (selling.child('a'), CLASS): 20,
                (selling.child('b'), CLASS): 8,
            }
        )

    def test_aggregate_sets_the_multiplier(self):
        self.start_host('a', selling='fixed')
        self.start_host('b', dedicated='4-11', selling='fixed')
        aggregate = self.api.post_aggregate({'aggregate': {'name': 'last'}})
        self.api.add_host_to_aggregate(aggregate['id'], 'a')
        metadata = {'priority_weight_multiplier': '0'}
        self.api.api_post(
            f'/os-aggregates/{aggregate["id"]}/action',
            {'set_metadata': {'metadata': metadata}},
        )
        self.assertEqual('b', self.host_of(self.boot_lent()))

    def test_lent_servers_do_not_make_a_host_look_full(self):
        self.flags(
            group='filter_scheduler',
            ram_weight_multiplier=0,
            disk_weight_multiplier=0,
        )
        self.start_host('a', selling='fixed')
        self.start_host('b')
        self.boot_lent(14)
        self.boot(host='b')
        self.assertEqual('a', self.host_of(self.boot()))
