import os
import sqlite3
import subprocess
import sys
import threading

import fixtures
from nova import objects
from oslo_db import exception as db_exception
import sqlalchemy

from nova_priority.manage import adoption
from nova_priority.manage import cells
from nova_priority.manage import change
from tests import command
from tests.functional import base

try:
    from nova.db.main import api as db
except ImportError:  # Train
    from nova.db.sqlalchemy import api as db


class ServerTestCase(base.CloudTestCase):
    def setUp(self):
        super().setUp()
        # The test cloud has read its configuration already.
        self.patch_return('nova_priority.manage.startup.start_nova', None)
        self.flags(cpu_allocation_ratio=8)
        self.start_host()

    def server(self, *argv, code=0):
        result = command.run('server', *argv, '-f', 'json')
        self.assertEqual(code, result.code, result.err)
        return result

    def listed(self, *argv):
        return {
            row['id']: (row['priority'], row['source'])
            for row in self.server('list', *argv).json
        }

    def hints(self, server):
        spec = objects.RequestSpec.get_by_instance_uuid(self.context, server)
        return spec.scheduler_hints

    def update(self, server, **fields):
        instance = self.instance(server)
        instance.update(fields)
        instance.save()

    def unscheduled(self, hint):
        with fixtures.MockPatch(
            'nova.conductor.api.ComputeTaskAPI.schedule_and_build_instances'
        ):
            return self.api.post_server(self.request(hint=hint))['id']

    def count_queries(self, *argv):
        queries = []
        ours = threading.get_ident()

        def note(connection, cursor, statement, *rest):
            # The cloud's services query in the background.
            if 'FROM' in statement and threading.get_ident() == ours:
                queries.append(statement)

        engines = sqlalchemy.engine.Engine
        sqlalchemy.event.listen(engines, 'before_cursor_execute', note)
        try:
            self.server(*argv)
        finally:
            sqlalchemy.event.remove(engines, 'before_cursor_execute', note)
        return len(queries)


class TestList(ServerTestCase):
    def test_every_kind_of_server_and_each_filter(self):
        high, low = self.boot(base.HIGH), self.boot(hint='low')
        ordinary = self.boot()
        self.delete(self.boot(hint='low'))
        too_large = self.make_flavor(base.LOW, vcpus=3)
        in_cell0 = self.boot(flavorRef=too_large, status='ERROR')
        building = self.unscheduled('low')
        self.update(ordinary, project_id='other')
        self.useFixture(fixtures.MockPatchObject(cells, 'PAGE', 2))

        self.assertEqual(
            {
                high: ('high', 'flavor'),
                low: ('low', 'hint'),
                ordinary: (None, None),
                in_cell0: ('low', 'flavor'),
                building: ('low', 'hint'),
            },
            self.listed(),
        )
        for argv, wanted in [
            (['--host', 'a'], {high, low, ordinary}),
            (['--host', '.'], set()),
            (['--project', 'other'], {ordinary}),
            (['--priority', 'ordinary'], {ordinary}),
            (['--priority', 'LOW', '--host', 'a'], {low}),
            (
                ['--host', 'a', '--sort-column', 'source'],
                {high, low, ordinary},
            ),
        ]:
            self.assertEqual(wanted, set(self.listed(*argv)), argv)

    def test_no_query_for_each_server(self):
        commands = [['list'], ['adopt', '--dry-run']]
        counts = []
        for _ in range(2):
            with self.stock_api():
                self.boot(hint='low')
            counts.append([self.count_queries(*argv) for argv in commands])
        self.assertEqual(counts[0], counts[1])
        self.assertNotIn(0, counts[0])


class TestSet(ServerTestCase):
    def refused(self, server, words, *argv):
        result = self.server(
            'set', server, *(argv or ['--priority', 'low']), code=1
        )
        self.assertIn(words, result.err)
        self.assertEqual(1, result.err.count('\n'), result.err)

    def test_set_and_clear_reach_the_guest_when_they_say(self):
        server = self.boot()

        done = self.server('set', server.upper(), '--priority', 'Low').json
        self.assertEqual(
            (None, 'low', 'hint'),
            (done['previous_priority'], done['priority'], done['source']),
        )
        self.assertIn('hard reboot', done['takes_effect'])
        self.assertEqual({'priority': ['low']}, self.hints(server))
        self.hard_reboot(server)
        self.assert_floats(server, base.LOW_PARTITION, '0-13')
        again = self.server('set', server, '--priority', 'low').json
        self.assertIsNone(again['takes_effect'])

        self.act(server, 'shelve', status='SHELVED_OFFLOADED')
        done = self.server('set', server, '--no-priority').json
        self.assertEqual('when it is unshelved', done['takes_effect'])
        self.assertEqual({}, self.hints(server))
        self.assertEqual([], self.server('adopt').json)
        self.act(server, 'unshelve')
        self.assert_floats(server, None, '12-13')

    def pending(self):
        (row,) = self.server('list').json
        return row['pending_change']

    def test_a_change_is_pending_until_the_guest_has_it(self):
        server = self.boot()
        self.assertIsNone(self.pending())
        for _ in range(2):
            done = self.server('set', server, '--priority', 'low').json
            self.assertIn('hard reboot', done['takes_effect'])
        self.act(server, 'reboot', {'type': 'SOFT'})
        self.assertEqual('ordinary to low', self.pending())
        self.hard_reboot(server)
        self.assertIsNone(self.pending())

        # A change that is taken back leaves nothing to wait for.
        self.server('set', server, '--no-priority')
        self.assertEqual('low to ordinary', self.pending())
        self.server('set', server, '--priority', 'low')
        self.assertIsNone(self.pending())

        self.server('set', server, '--no-priority')
        self.start_host('b')
        self.live_migrate(server, 'b')
        self.assertIsNone(self.pending())

        self.server('set', server, '--priority', 'low')
        self.resize(server, {})
        self.assertIsNone(self.pending())

    def test_a_change_is_among_the_actions_of_the_server(self):
        server = self.boot()
        for _ in range(2):
            self.server('set', server, '--priority', 'low')

        path = f'/servers/{server}/os-instance-actions'
        (request,) = [
            action['request_id']
            for action in self.api.api_get(path).body['instanceActions']
            if action['action'] == 'set_priority'
        ]
        action = self.api.api_get(f'{path}/{request}').body['instanceAction']
        self.assertEqual(
            [('priority_ordinary_to_low', 'Success')],
            [(each['event'], each['result']) for each in action['events']],
        )

    def test_rules_of_create(self):
        image = self.make_image(hw_cpu_policy='dedicated')
        pinned = self.boot(base.LOW, hint='high', imageRef=image)

        self.refused(pinned, "the image property 'hw_cpu_policy'")
        # The flavor's own priority would not fit either.
        self.refused(pinned, 'hw:cpu_priority', '--no-priority')
        self.assertEqual('high', self.instance(pinned).priority)
        self.assertEqual({'priority': ['high']}, self.hints(pinned))

    def test_servers_that_cannot_change(self):
        self.refused(base.IMAGE, 'There is no server')
        self.refused(self.unscheduled('low'), 'busy (scheduling)')
        too_large = self.make_flavor(vcpus=3)
        self.refused(
            self.boot(flavorRef=too_large, status='ERROR'),
            'never given a host',
        )
        self.flags(allow_resize_to_same_host=True)
        server = self.boot()
        self.update(server, task_state='migrating')
        self.refused(server, 'busy (migrating)')
        self.update(server, task_state=None)
        self.resize(server, {})
        self.refused(server, 'Confirm or revert')
        self.assertIsNone(self.instance(server).priority)
        self.delete(server)
        self.refused(server, 'has been deleted')

    def test_a_task_that_begins_meanwhile_wins(self):
        server = self.boot()
        with fixtures.MockPatchObject(
            change,
            'check',
            lambda *_: self.update(server, task_state='resize_prep'),
        ):
            self.refused(server, 'busy')
        self.assertIsNone(self.instance(server).priority)
        self.assertEqual({}, self.hints(server))

    def test_half_a_change_is_completed_by_repeating_it(self):
        server = self.boot(hint='low')
        with fixtures.MockPatchObject(
            objects.RequestSpec,
            'save',
            side_effect=db_exception.DBConnectionError('gone'),
        ):
            self.refused(server, 'run this command again', '--no-priority')
        self.server('set', server, '--no-priority')
        self.assertEqual({}, self.hints(server))


class TestAdopt(ServerTestCase):
    def adopt(self, *argv, code):
        rows = self.server('adopt', *argv, code=code).json
        return {row['id']: row['result'] for row in rows}

    def test_dry_run_then_twice(self):
        self.boot(hint='low')
        with self.stock_api():
            low = self.boot(hint=' LOW')
            high = self.boot(base.DEDICATED, hint='high')
            unfit, bad = self.boot(hint='high'), self.boot(hint='urgent')
            building = self.unscheduled('low')
            self.delete(self.boot(hint='low'))
        self.useFixture(fixtures.MockPatchObject(cells, 'PAGE', 2))
        skipped = dict.fromkeys([unfit, bad, building], 'skipped')

        self.assertEqual({}, self.adopt('--host', 'b', code=0))
        self.assertEqual(
            {low: 'would adopt', high: 'would adopt', **skipped},
            self.adopt('--dry-run', code=1),
        )
        self.assertIsNone(self.instance(low).priority)
        self.assertEqual(
            {low: 'adopted', high: 'adopted', **skipped}, self.adopt(code=1)
        )
        self.assertEqual(
            ['low', 'high', None, None],
            [self.instance(id).priority for id in (low, high, unfit, bad)],
        )
        for server in (unfit, bad):
            self.server('set', server, '--no-priority')
        self.assertEqual({}, self.adopt('--host', 'a', code=0))

    def test_a_database_model_that_has_changed_is_named(self):
        with fixtures.MockPatchObject(adoption.models, 'RequestSpec', object):
            error = self.assertRaises(RuntimeError, adoption._find_database)
        self.assertIn('RequestSpec.spec does not exist', str(error))

    def test_hint_that_leaves_a_low_flavor_needs_the_operator(self):
        image = self.make_image(hw_cpu_policy='dedicated')
        with self.stock_api():
            server = self.boot(base.LOW, hint='high', imageRef=image)
        self.assertEqual({server: 'skipped'}, self.adopt(code=1))
        self.assertEqual('low', self.instance(server).priority)


class TestOwnProcess(ServerTestCase):
    """The installed command, on copies of the test cloud's databases."""

    def copy(self, engine, name):
        path = os.path.join(self.folder, f'{name}.db')
        script = '\n'.join(engine.raw_connection().iterdump())
        sqlite3.connect(path).executescript(script)
        return f'sqlite:///{path}'

    def export(self):
        self.folder = self.useFixture(fixtures.TempDir()).path
        urls = {}
        for cell in cells.get_all():
            with cells.target(cell) as context:
                manager = db.get_context_manager(context)
                urls[cell] = self.copy(manager.writer.get_engine(), cell.name)
        for cell, url in urls.items():
            cell.database_connection = url
            cell.save()
        objects.CellMapping(
            self.context,
            uuid=base.IMAGE,
            name='broken',
            database_connection=f'sqlite:///{self.folder}/missing/cell.db',
            transport_url='fake:/',
        ).create()
        api = self.copy(adoption.context_manager.writer.get_engine(), 'api')
        with open(os.path.join(self.folder, 'nova.conf'), 'w') as conf:
            conf.write(
                '[DEFAULT]\nmy_ip = 127.0.0.1\ntransport_url = fake:/\n'
                'service_down_time = 86400\n'
                f'[api_database]\nconnection = {api}\n'
                '[database]\nconnection = sqlite://\n'
            )

    def run_command(self, *argv):
        program = os.path.join(sys.prefix, 'bin', 'nova-priority')
        done = subprocess.run(
            [program, *argv, '--config-dir', self.folder],
            env={
                'LC_ALL': 'C',
                'PYTHONPATH': os.environ.get('PYTHONPATH', ''),
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding='utf-8',
        )
        return command.Result(done.returncode, done.stdout, done.stderr)

    def test_with_a_cell_down(self):
        with self.stock_api():
            server = self.boot(hint='low', name='café')
        self.export()

        adopted = self.run_command('server', 'adopt')
        self.assertRegex(adopted.err, r'\ACannot use .* cell broken: .*\n\Z')
        self.assertEqual(1, adopted.code)
        self.assertRegex(adopted.out, f'{server} .* caf.* low .* adopted')

        cleared = self.run_command(
            'server', 'set', '--no-priority', server, '-f', 'json'
        )
        self.assertEqual(0, cleared.code)
        self.assertRegex(cleared.err, r'\AChanged .* low to ordinary.\n\Z')
        self.assertEqual('low', cleared.json['previous_priority'])

        fleet = self.run_command('check', '--fleet', '-f', 'json')
        node, cell = fleet.json
        self.assertEqual(('a', True), (node['host'], node['mixing']))
        self.assertEqual(('broken', 'unknown'), (cell['cell'], cell['result']))
        self.assertEqual('', fleet.err)
        self.assertNotEqual(0, fleet.code)
