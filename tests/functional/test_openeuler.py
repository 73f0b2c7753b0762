"""The manual's way from openEuler's Nova, with the page's own statements.

openEuler's code does not run here. Its API stores a hint as the stock one
does, and the test adds what its patch adds to the databases.
"""

import contextlib
import io
import pathlib
import re
import shlex
import subprocess

import fixtures
from nova.cmd import manage
import nova.version
import sqlalchemy

from nova_priority.manage import cells
from tests import command
from tests.functional import base
from tests.functional import test_command_server

PAGE = pathlib.Path(__file__).parents[2] / 'doc/source/openeuler.rst'


class TestSteps(base.CloudTestCase):
    def setUp(self):
        if not nova.version.version_string().startswith('25.'):
            self.skipTest("openEuler's patch is for Yoga")
        super().setUp()
        self.patch_return('nova_priority.manage.startup.start_nova', None)
        self.flags(cpu_allocation_ratio=8)
        self.start_host()
        self.page = PAGE.read_text()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)

    def sql(self, statement):
        """Run a statement in each cell database, and return all rows."""
        rows = []
        for cell in cells.get_all():
            with cells.target(cell) as context:
                manager = test_command_server.db.get_context_manager(context)
                with manager.writer.get_engine().begin() as connection:
                    result = connection.execute(sqlalchemy.text(statement))
                    rows += result.fetchall() if result.returns_rows else []
        return rows

    def become_openeuler(self, priorities):
        self.sql('ALTER TABLE instances ADD COLUMN priority VARCHAR(255)')
        self.sql("UPDATE alembic_version SET version_num = 'd44517dc62a1'")
        for server, name in priorities.items():
            self.sql(
                f"UPDATE instances SET priority = '{name}' "
                f"WHERE uuid = '{server}'"
            )

    def changed(self):
        """Return the servers that the page's comparison shows."""
        ours, rest = re.search(
            r'\$ nova-priority (server list .*?) \| (.*)', self.page
        ).groups()
        done = subprocess.run(
            ['sh', '-c', rest],
            input=command.run(*shlex.split(ours)).out,
            stdout=subprocess.PIPE,
            universal_newlines=True,
            cwd=self.folder,
        )
        self.assertIn(done.returncode, (0, 1))
        return set(re.findall(r'(?m)^[<>] (\S+)', done.stdout))

    def test_the_steps(self):
        record, stamp = re.findall(r'code-block:: sql\s+([^;]+);', self.page)
        with self.stock_api():
            ordinary, by_flavor = self.boot(), self.boot(base.HIGH)
            by_hint = self.boot(hint='low')
            resized = self.boot()
            too_large = self.make_flavor(base.LOW, vcpus=3)
            in_cell0 = self.boot(flavorRef=too_large, status='ERROR')
            self.delete(self.boot())
        # The last was low when it was made, and has an ordinary flavor now.
        self.become_openeuler(
            {
                by_flavor: 'high',
                by_hint: 'low',
                in_cell0: 'low',
                resized: 'low',
            }
        )
        database = manage.DbCommands()
        with contextlib.redirect_stdout(io.StringIO()) as said:
            self.assertEqual(1, database.sync())
        self.assertIn('d44517dc62a1', said.getvalue())

        rows = sorted(map('\t'.join, self.sql(record)))
        self.assertEqual(5, len(rows))
        (self.folder / 'before').write_text('\n'.join(rows) + '\n')
        self.sql(stamp)
        self.assertFalse(database.sync())
        self.assertEqual(
            [('16f1fbcab42b',)] * 2, self.sql('SELECT * FROM alembic_version')
        )

        self.assertEqual({by_hint, resized}, self.changed())
        self.assertEqual(0, command.run('server', 'adopt').code)
        self.assertEqual({resized}, self.changed())
        command.run('server', 'set', resized, '--priority', 'low')
        self.assertEqual(set(), self.changed())

        # The shadow table lacks the column.
        archived = test_command_server.db.archive_deleted_rows(max_rows=1000)
        self.assertEqual(1, archived[0]['instances'])

        for server in (by_hint, resized):
            self.hard_reboot(server)
        for server in (by_hint, resized, self.boot(hint='low')):
            self.assert_floats(server, base.LOW_PARTITION, '0-13')
        self.assert_pinned(by_flavor, base.HIGH_PARTITION, '0-11')
        self.assert_floats(ordinary, None, '12-13')
