"""``nova-priority evict`` with openstacksdk, on Nova's API and databases.

Prometheus is a stand-in here. tests/e2e has the real one.
"""

import contextlib
import json
import os
import pathlib
import socket
import time
import types
import uuid

import fixtures
from keystoneauth1 import discover
from keystoneauth1 import exceptions as auth_exceptions
from nova import objects
from oslo_db import exception as db_exception
import oslo_messaging

from nova_priority.eviction import compute
from nova_priority.eviction import history
from nova_priority.eviction import records
from nova_priority.manage import cells
from tests import command
from tests import eviction
from tests.functional import base
from tests.functional import selling

EVIDENCE = {
    'signal_ratio': 0.25,
    'threshold_ratio': 0.05,
    'trouble_seconds': 150,
}
SKIPPED = ('skipped', None, None)
BLOCKED = ('blocked', None, None)
WAITING = ('waiting', None, None)


class EvictTestCase(base.CloudTestCase):
    def setUp(self):
        super().setUp()
        # The test cloud has read its configuration already.
        self.patch_return('nova_priority.manage.startup.start_nova', None)
        self.query = self.patch_return(
            'nova_priority.eviction.prometheus.query', []
        )
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.state = self.folder / 'state'
        self.flags(cpu_allocation_ratio=8)
        self.start_host('a')
        self.start_host('b')
        # What Nova's fixture takes in place of Keystone's word.
        self.headers = {}
        self.patch_return(
            'keystoneauth1.token_endpoint.Token.get_headers', self.headers
        )
        self.log_in('admin')
        if base.TRAIN:
            # Its fixture answers 204 where a 401 would make the SDK log in.
            get = discover.get_version_data
            self.stub_out(
                'keystoneauth1.discover.get_version_data',
                lambda session, url, **kwargs: get(session, url, True),
            )

    def log_in(self, user, endpoint=None):
        url = endpoint or (
            self.api.auth_url if base.TRAIN else self.api.base_url
        )
        cloud = {
            'auth_type': 'admin_token',
            'auth': {'token': 'unused', 'endpoint': url},
            'compute_endpoint_override': url,
        }
        path = self.folder / 'clouds.yaml'
        path.write_text(json.dumps({'clouds': {'test': cloud}}))
        for name in [name for name in os.environ if name[:3] == 'OS_']:
            self.useFixture(fixtures.EnvironmentVariable(name))
        self.useFixture(
            fixtures.EnvironmentVariable('OS_CLIENT_CONFIG_FILE', str(path))
        )
        self.headers.update(
            {
                'X-Auth-Token': f'{user}:{self.api.project_id}',
                'X-Auth-User': user,
                'X-Auth-Project-Id': self.api.project_id,
                'X-Roles': 'reader,member' + ',admin' * (user == 'admin'),
            }
        )

    def report(self, *hosts):
        self.query.return_value = [each for host in hosts for each in host]

    def name(self, *servers):
        """Have host a name these servers, while b is calm."""
        self.report(eviction.series('a', *servers), eviction.series('b'))

    def evict(self, *argv, code=0, cooldown=1e-6):
        result = command.run(
            *('evict', '--prometheus=http://127.0.0.1:1', '--os-cloud=test'),
            *('--state-dir', self.state, '--cooldown', cooldown),
            *('-f', 'json', *argv),
        )
        self.assertEqual(code, result.code, result.err)
        return result

    def outcomes(self, *argv, **kwargs):
        return [
            (row['outcome'], row['action'], row['destination'])
            for row in self.evict(*argv, **kwargs).json
        ]

    def actions(self, server):
        found = self.api.api_get(f'/servers/{server}/os-instance-actions')
        names = [each['action'] for each in found.body['instanceActions']]
        return [name for name in reversed(names) if name != 'create']

    def update(self, server, **fields):
        instance = self.instance(server)
        instance.update(fields)
        instance.save()

    def skip_ahead(self, seconds):
        clock = types.SimpleNamespace(time=lambda: time.time() + seconds)
        self.useFixture(
            fixtures.MonkeyPatch('nova_priority.eviction.run.time', clock)
        )

    def never_migrating(self):
        """Return a context in which a migration begins, and never ends."""
        return fixtures.MockPatch(
            'nova.compute.rpcapi.ComputeAPI.live_migration'
        )

    def arrive(self, server, host):
        self.wait_until(
            lambda: self.host_of(server) == host, lambda: self.host_of(server)
        )
        self.wait_for(server, 'ACTIVE')


class TestMoves(EvictTestCase):
    def test_server_on_lent_cpus_goes_only_where_they_are_left(self):
        for host in 'cde':
            self.start_host(host, dedicated='8-11', selling='fixed')
        flavor = self.make_flavor(selling.lent(5), 5)
        server = self.boot(flavorRef=flavor, host='c')
        self.boot(flavorRef=flavor, host='d')

        self.report(eviction.series('c', server), *map(eviction.series, 'abd'))
        self.assertEqual([SKIPPED, BLOCKED], self.outcomes(code=1))
        self.assertEqual([], self.actions(server))

        self.report(
            eviction.series('c', server), *map(eviction.series, 'abde')
        )
        self.assertEqual([('requested', 'live-migrate', 'e')], self.outcomes())
        self.arrive(server, 'e')

    def test_dry_run_then_one_move_then_the_cool_down(self):
        first = self.boot(hint='low', host='a')
        second = self.boot(base.LOW, host='a')
        self.name(first, second)
        row = {
            'server': first,
            'host': 'a',
            'reason': 'high_wait',
            'action': 'live-migrate',
            'destination': 'b',
            'outcome': 'planned',
            'detail': 'that host is calm and has room',
            'evidence': EVIDENCE,
        }
        self.assertEqual([row], self.evict('--dry-run').json)
        self.assertEqual([], self.actions(first))
        self.assertFalse(self.state.exists())

        result = self.evict(cooldown=300)
        self.assertEqual([{**row, 'outcome': 'requested'}], result.json)
        self.assertIn(
            'Eviction requested: that host is calm and has room. '
            f'server={first} host=a reason=high_wait action=live-migrate '
            'destination=b signal_ratio=0.25 threshold_ratio=0.05 '
            'trouble_seconds=150\n',
            result.err,
        )
        self.arrive(first, 'b')
        self.assert_floats(first, base.LOW_PARTITION, '0-13')

        self.name(second)
        self.assertEqual(
            [('done', 'live-migrate', 'b'), ('waiting', None, None)],
            self.outcomes(cooldown=300),
        )
        self.assertEqual([], self.actions(second))
        self.skip_ahead(301)
        self.assertEqual(
            [('requested', 'live-migrate', 'b')], self.outcomes(cooldown=300)
        )
        self.arrive(second, 'b')

        # Now b cannot cope, and a looks calm.
        self.report(eviction.series('a'), eviction.series('b', first))
        self.assertEqual(
            [('done', 'live-migrate', 'b'), SKIPPED, BLOCKED],
            self.outcomes(code=1),
        )

    def test_only_a_low_server_on_that_host_by_novas_record(self):
        high = self.boot(base.HIGH, host='a')
        high_by_hint = self.boot(
            {**base.LOW, **base.DEDICATED}, hint='high', host='a'
        )
        claims = {'priority': 'low', 'cpu_priority': 'low'}
        ordinary = self.boot(host='a', metadata=claims, tags=['low'])
        elsewhere = self.boot(hint='low', host='b')
        locked = self.boot(hint='low', host='a')
        self.api.post_server_action(locked, {'lock': None})
        deleted = self.boot(hint='low', host='a')
        self.delete(deleted)
        wanted = {
            high: "by Nova's record it is high",
            high_by_hint: "by Nova's record it is high",
            ordinary: "by Nova's record it is ordinary",
            elsewhere: "by Nova's record it is on b",
            locked: 'it is locked',
            deleted: 'Nova has no such server',
            str(uuid.uuid4()): 'Nova has no such server',
        }
        self.name(*wanted)

        *rows, last = self.evict('--fallback', 'stop', code=1).json

        self.assertEqual(wanted, {r['server']: r['detail'] for r in rows})
        self.assertEqual({'skipped'}, {row['outcome'] for row in rows})
        self.assertEqual(('a', 'blocked'), (last['host'], last['outcome']))
        for server in (high, high_by_hint, ordinary, elsewhere):
            self.assertEqual([], self.actions(server))

    def test_refusals_lead_to_the_next_host_and_then_the_fallback(self):
        self.start_host('small', dedicated='0-12', shared='13')
        self.start_host('off')
        service = objects.Service.get_by_compute_host(self.context, 'off')
        service.disabled = True
        service.save()
        first, second, third = (self.boot(hint='low', host='a') for _ in 'abc')
        others = eviction.series('small', cpus=9), eviction.series('off')
        self.report(eviction.series('a', first), eviction.series('b'), *others)
        self.assertEqual(
            [
                ('refused', 'live-migrate', 'small'),
                ('requested', 'live-migrate', 'b'),
            ],
            self.outcomes('--fallback', 'stop'),
        )
        self.arrive(first, 'b')

        others += (eviction.series('b', seconds=20),)
        self.report(eviction.series('a', second), *others)
        self.assertEqual(
            [('done', 'live-migrate', 'b'), WAITING],
            self.outcomes(cooldown=300),
        )
        refused = ('refused', 'live-migrate', 'small')
        self.skip_ahead(301)
        self.assertEqual(
            [refused, WAITING], self.outcomes('--fallback=stop', cooldown=300)
        )
        self.wait_for(second, 'ACTIVE')
        self.skip_ahead(602)
        self.assertEqual(
            [refused, ('requested', 'stop', None)],
            self.outcomes('--fallback=stop', cooldown=300),
        )
        self.wait_for(second, 'SHUTOFF')

        self.report(eviction.series('a', third))
        self.assertEqual(
            [('done', 'stop', None), ('requested', 'shelve', None)],
            self.outcomes('--fallback', 'shelve'),
        )
        self.wait_for(third, 'SHELVED_OFFLOADED')
        self.name()
        self.assertEqual([('done', 'shelve', None)], self.outcomes())

    def test_one_at_a_time(self):
        first, second = (self.boot(hint='low', host='a') for _ in 'ab')
        self.name(first, second)
        with history.History(self.state).lock():
            self.assertIn('another run', self.evict().json[0]['detail'])
        with self.never_migrating():
            self.evict()

        self.assertEqual(
            'it is still migrating', self.evict().json[0]['detail']
        )
        # As from another controller, which has a history of its own.
        self.state = self.folder / 'other'
        self.assertEqual(
            f'the low server {first} is migrating',
            self.evict().json[-1]['detail'],
        )
        self.assertEqual(['live-migration'], self.actions(first))
        self.assertEqual([], self.actions(second))


class TestCells(EvictTestCase):
    NUMBER_OF_CELLS = 2

    def setUp(self):
        if base.TRAIN:
            self.skipTest("Train's test hosts are all in one cell")
        super().setUp()

    def test_stuck_server_or_dead_cell_does_not_halt_the_other_cell(self):
        self.start_host('c', cell_name='cell2')
        self.start_host('d', cell_name='cell2')
        stuck, other = (self.boot(hint='low', host='c') for _ in 'ab')
        first, second = (self.boot(hint='low', host='a') for _ in 'ab')

        def name(server):
            self.report(
                eviction.series('c', stuck, other, reason='memory'),
                eviction.series('a', server),
                *map(eviction.series, 'bd'),
            )

        name(first)
        with self.never_migrating():
            self.assertEqual(
                [('requested', 'live-migrate', 'd')], self.outcomes()
            )
        self.assertEqual(
            [
                ('waiting', 'live-migrate', 'd'),
                SKIPPED,
                WAITING,
                ('requested', 'live-migrate', 'b'),
            ],
            self.outcomes(),
        )
        self.arrive(first, 'b')

        name(second)
        self.skip_ahead(3601)
        rows = self.evict('--dry-run', code=1).json
        self.assertEqual(
            ['overdue', 'done', 'skipped', 'overdue', 'planned'],
            [row['outcome'] for row in rows],
        )
        self.assertEqual(stuck, rows[0]['server'])
        self.assertIn(stuck, rows[3]['detail'])

        read, attempts = cells.instances, []

        def instances(cell, wanted):
            if cell.name == 'cell2':
                attempts.append(cell)
                with cells.target(cell):
                    raise db_exception.DBConnectionError('refused')
            return read(cell, wanted)

        with fixtures.MockPatchObject(cells, 'instances', instances):
            rows = self.evict(code=1).json
        self.assertEqual(
            ['blocked', 'done', 'blocked', 'requested'],
            [row['outcome'] for row in rows],
        )
        self.assertIn('the database of cell cell2', rows[2]['detail'])
        self.assertEqual(1, len(attempts))
        self.arrive(second, 'b')


class TestFaults(EvictTestCase):
    def setUp(self):
        super().setUp()
        self.server = self.boot(hint='low', host='a')
        self.name(self.server)

    def assert_nothing_done(self, words, *argv):
        result = self.evict('--fallback', 'stop', *argv, code=1)
        self.assertRegex(result.err, rf'\A[^\n]*{words}[^\n]*\n\Z')
        self.assertEqual([], self.actions(self.server))
        self.assertEqual([], history.History(self.state).load())

    def test_api_that_is_absent_slow_or_refuses(self):
        self.assert_nothing_done('Cloud other was not', '--os-cloud=other')
        # Nova's default, which Train's fixture waives.
        self.set_rules(
            {'os_compute_api:os-extended-server-attributes': 'is_admin:True'}
        )
        self.log_in('tenant')
        self.assert_nothing_done('names an administrator')
        with socket.socket() as silent:
            silent.bind(('127.0.0.1', 0))
            url = f'http://127.0.0.1:{silent.getsockname()[1]}/v2.1'
            self.log_in('admin', url)
            self.assert_nothing_done("Cannot use Nova's API")
            silent.listen(9)
            self.assert_nothing_done('within 0.1 s', '--timeout=0.1')

    @contextlib.contextmanager
    def placement_stopped(self):
        """Send all of Nova to a port on which Placement does not listen."""
        fixture = (
            self.placement_api if base.TRAIN else self.placement
        ).fixture
        with socket.socket() as closed:
            closed.bind(('127.0.0.1', 0))
            url = f'http://127.0.0.1:{closed.getsockname()[1]}'
            with fixtures.MockPatchObject(fixture, 'endpoint', url):
                yield

    def test_nothing_is_asked_of_nova_while_a_service_is_down(self):
        with self.placement_stopped():
            self.assert_nothing_done('Cannot use Placement')
        with fixtures.MockPatch(
            'placement.objects.allocation_candidate.AllocationCandidates.'
            'get_by_requests',
            side_effect=db_exception.DBError(),
        ):
            self.assert_nothing_done('Placement: it answered 500')
        with self.forced_down('nova-scheduler'):
            self.assert_nothing_done('No nova-scheduler is up')
        with self.forced_down('nova-compute'):
            (row,) = self.evict('--fallback=stop', code=1).json
        self.assertEqual('nova-compute is down on that host', row['detail'])
        self.assertEqual([], self.actions(self.server))
        self.wait_for(self.server, 'ACTIVE')

    @contextlib.contextmanager
    def forced_down(self, binary):
        def force(down):
            for cell in self.cell_mappings.values():
                with cells.target(cell) as context:
                    for each in objects.ServiceList.get_by_binary(
                        context, binary
                    ):
                        each.forced_down = down
                        each.save()

        force(True)
        yield
        force(False)

    def test_server_in_error_halts_evictions_until_it_is_reset(self):
        second = self.boot(hint='low', host='a')
        self.name(self.server, second)
        # Placement stops just after we have checked it.
        with self.placement_stopped(), fixtures.MockPatch(
            'nova_priority.eviction.placement.confirm'
        ):
            asked, found = self.evict(code=1).json
        self.assertEqual('ERROR', self.api.get_server(self.server)['status'])
        self.assertEqual('unanswered', asked['outcome'])
        self.assertEqual('failed', found['outcome'])
        self.assertIn(f'set --state active {self.server}', found['detail'])

        self.skip_ahead(30 * 86400)
        self.assertEqual([found], self.evict('--fallback=stop', code=1).json)
        self.assertEqual([], self.actions(second))

        self.act(self.server, 'os-resetState', {'state': 'active'})
        self.assertEqual(
            [
                ('failed', 'live-migrate', 'b'),
                ('requested', 'live-migrate', 'b'),
            ],
            self.outcomes(code=1),
        )
        self.arrive(second, 'b')

        # An ERROR on the destination is no success either.
        self.api.post_server_action(second, {'lock': None})
        self.update(second, vm_state='error')
        self.assertEqual(
            [('failed', 'live-migrate', 'b')], self.outcomes(code=1)
        )

    def test_destination_that_is_down_and_a_server_that_comes_back(self):
        service = objects.Service.get_by_compute_host(self.context, 'b')
        service.forced_down = True
        service.save()
        self.assertEqual([BLOCKED], self.outcomes('--fallback=stop', code=1))
        service.disabled = True
        service.save()
        self.evict('--fallback=stop')
        self.wait_for(self.server, 'SHUTOFF')
        self.assertFalse(records.look_up(self.server).restarted)

        self.api.post_server_action(self.server, {'os-start': None})
        self.wait_for(self.server, 'ACTIVE')
        # These fill the first page of its events.
        self.patch(records, '_EVENTS_PER_PAGE', 2)
        for action in ('lock', 'unlock', 'unlock'):
            self.api.post_server_action(self.server, {action: None})
        self.name()
        self.assertEqual([('done', 'stop', None)], self.outcomes())

    def test_only_the_conductors_record_lets_evictions_go_on(self):
        with fixtures.MockPatch(
            'nova.conductor.api.ComputeTaskAPI.live_migrate_instance',
            side_effect=oslo_messaging.MessagingTimeout('no reply'),
        ):
            self.assertEqual(
                [('unanswered', 'live-migrate', 'b')], self.outcomes(code=1)
            )
        self.assertEqual(
            [('blocked', 'live-migrate', 'b')], self.outcomes(code=1)
        )
        self.act(self.server, 'os-resetState', {'state': 'active'})
        with self.never_migrating():
            self.assertEqual('requested', self.outcomes(code=1)[-1][0])

        # Even if the request is buried under later events.
        self.patch(records, '_MOST_PAGES', 0)
        (migration,) = objects.MigrationList.get_by_filters(self.context, {})
        record = records.look_up(self.server)
        self.assertFalse(record.awaits_conductor)
        self.assertEqual(
            migration.created_at.timestamp(), record.migrating_since
        )

    def test_forbidden_migration_is_no_cause_for_the_fallback(self):
        self.set_rules({'os_compute_api:os-migrate-server:migrate_live': '!'})
        self.set_rules(
            {'os_compute_api:os-migrate-server:migrate_live:host': '!'}
        )
        for _ in range(2):
            (row,) = self.evict('--fallback', 'stop', code=1).json
            self.assertEqual('error', row['outcome'])
            self.assertIn('403', row['detail'])
        self.assertEqual(
            [SKIPPED, BLOCKED], self.outcomes('--fallback', 'stop', code=1)
        )
        self.assertEqual([], self.actions(self.server))

    def test_answer_that_is_lost_after_nova_has_acted(self):
        request = compute.Compute._request

        def lose_the_answer(nova, method, *args, **kwargs):
            response = request(nova, method, *args, **kwargs)
            if method == 'POST':
                raise auth_exceptions.ConnectTimeout()
            return response

        with fixtures.MockPatchObject(
            compute.Compute, '_request', lose_the_answer
        ):
            self.assertEqual(
                [('unanswered', 'live-migrate', 'b')], self.outcomes(code=1)
            )
        self.arrive(self.server, 'b')
        self.name()
        self.assertEqual([('done', 'live-migrate', 'b')], self.outcomes())
        self.assertEqual(['live-migration'], self.actions(self.server))

    def test_migration_that_fails_is_reported_and_not_repeated(self):
        with fixtures.MockPatch(
            'nova.compute.manager.ComputeManager.pre_live_migration',
            side_effect=OSError('No space left on device'),
        ):
            self.evict()
            self.wait_for(self.server, 'ACTIVE')
        self.assertEqual(
            [('failed', 'live-migrate', 'b'), SKIPPED, BLOCKED],
            self.outcomes(code=1),
        )

    def test_database_history_or_metrics_that_are_not_there(self):
        with fixtures.MockPatchObject(
            objects.AggregateList,
            'get_all',
            side_effect=db_exception.DBConnectionError('refused'),
        ):
            self.assert_nothing_done('Cannot use the API database')
        self.report()
        self.assert_nothing_done('has no recent eviction metrics')
        self.name(self.server)
        (self.state / 'evictions.new').mkdir()
        self.assert_nothing_done('Cannot keep the history')
