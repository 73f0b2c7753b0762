import datetime
import time

import fixtures
import testtools

from nova_priority.agent import resource
from nova_priority.agent import status
from nova_priority.forecast import history
from nova_priority.forecast import rule
from nova_priority.forecast import table
from nova_priority.host import daemons
from nova_priority.host import promise
from tests import command
from tests.unit import fake_host

# 2024-03-09T00:00:00Z. The week passes the 13th, which no month can be.
START = 1709942400
# The database has a job in the second hour of each day.
USE = [
    (0.5, 6.25 if step % rule.DAY // 12 == 1 else 1.25)
    for step in range(rule.WEEK)
]


def dated(pattern, hours=0):
    zone = datetime.timezone(datetime.timedelta(hours=hours))
    return lambda seconds: datetime.datetime.fromtimestamp(
        seconds, zone
    ).strftime(pattern)


def rows(when=str, amount=str, between=',', use=USE, every=300):
    return [
        between.join([when(START + every * number), *map(amount, values)])
        for number, values in enumerate(use)
    ]


def text(body=None, header='time,web,db', end='\n'):
    return end.join([header, *(rows() if body is None else body), ''])


def comma(number):
    return str(number).replace('.', ',')


def with_row(row):
    """Return a file that has this as its line 4."""
    body = rows()
    body[2] = row
    return text(body)


def read(content):
    return history.from_table(table.parse(content.encode()), 16)


class SpellingsTest(testtools.TestCase):
    def assert_same(self, content):
        vms, warnings = read(content)
        self.assertEqual(
            USE, list(zip(vms['web'].use, vms['db'].use))[-rule.WEEK :]
        )
        self.assertEqual([None] * rule.WEEK, list(vms['db'].use[: rule.WEEK]))
        self.assertEqual((2, []), (len(vms), warnings))

    def test_layouts(self):
        for content in (
            '\ufeff' + text(end='\r\n'),
            text(end='\r'),
            text(end='\n\n,,\n# a note\n'),
            text(end=',,\n'),
            text(header='# columns, time, use\ntime,web,db\n########'),
            text(header='CPU use, March\n\nsep=,\n Time , web, "db"'),
            text(rows(amount=comma, between=';'), 'TIME;web;db'),
            text(rows(between='\t'), 'timestamp\tweb\tdb'),
            text(rows(amount=lambda each: f'"{comma(each)}"')),
            text(rows(amount=lambda each: f' {each:e} ')),
            text(rows()[::-1]),
            text(rows() + rows()[:9]),
            text([f'7,{row}' for row in rows()], ',time,web,db'),
            text(
                rows(use=[(web, '') for web, _ in USE])
                + rows(use=[('', db) for _, db in USE])
            ),
        ):
            self.assert_same(content)

    def test_times(self):
        for when in (
            lambda seconds: f'{seconds}.000',
            lambda seconds: f'{seconds}123',
            lambda seconds: f'{seconds}000000000',
            lambda seconds: str(seconds - START),
            lambda seconds: str(seconds + seconds // 300 % 7 * 3),
            dated('%Y-%m-%dT%H:%M:%SZ'),
            dated('%Y-%m-%d %H:%M:%S.123456789 UTC'),
            dated('%Y%m%dT%H%M%S%z', 5.5),
            dated('%Y-%m-%d %H:%M:%S %z CEST', 2),
            dated('%Y/%m/%d %H:%M'),
            dated('%d.%m.%Y %H:%M'),
            dated('%d/%m/%Y %H:%M'),
            dated('%m/%d/%Y %I:%M %p'),
            lambda seconds: (
                dated('%Y-%m-%dT%H:%M+01:00', 1)
                if seconds % 600
                else dated('%Y-%m-%dT%H:%M-03:30', -3.5)
            )(seconds),
        ):
            self.assert_same(text(rows(when)))

    def test_shorter_rows_are_averaged(self):
        use = [
            (web + change, db)
            for web, db in USE
            for change in (-0.5, 0.25, 0, 0.25, 0)
        ]
        self.assert_same(text(rows(use=use, every=60)))

    def test_longer_rows_are_repeated_with_a_warning(self):
        vms, (warning,) = read(text(rows(use=USE[::12], every=3600)))
        self.assertEqual(
            [db for _, db in USE], list(vms['db'].use[-rule.WEEK :])
        )
        self.assertIn('60 minutes apart', warning)

    def test_old_rows_may_be_longer_than_new_ones(self):
        days = 5 * rule.DAY
        vms, (warning,) = read(text(rows()[11:days:12] + rows()[days:]))
        # The row between the two parts might follow a gap.
        wanted = [db for _, db in USE]
        wanted[days - 12 : days - 1] = [None] * 11
        self.assertEqual(wanted, list(vms['db'].use[-rule.WEEK :]))
        self.assertIn('60 minutes apart', warning)

    def test_a_row_may_begin_with_a_spreadsheets_empty_cell(self):
        body = [f'#N/A,{row}' for row in rows()]
        vms, _ = read(text(['1,vcpus,2,8', *body], 'old,time,web,db'))
        self.assertEqual(6.25, max(vms['db'].use[-rule.WEEK :]))

    def test_use_far_above_a_size_is_a_warning(self):
        _, (warning,) = read(text(['vcpus,2,4', *rows()]))
        self.assertIn("'db' uses up to 6.25 CPUs", warning)

    def test_no_sample_is_never_zero(self):
        for cell in ('', ' ', 'NaN', 'null', '#N/A', '-'):
            vms, _ = read(with_row(f'{START + 600},{cell},1'))
            self.assertIsNone(vms['web'].use[rule.WEEK + 2], cell)
        for row in (f'{START + 600},1', ''):
            vms, _ = read(with_row(row))
            self.assertIsNone(vms['db'].use[rule.WEEK + 2])

    def test_three_decimals_after_a_comma(self):
        def three(number):
            return comma(f'{number:.3f}')

        self.assert_same(text(rows(amount=three, between=';'), 'time;web;db'))
        self.assert_same(text(rows(amount=lambda each: f'"{three(each)}"')))


class CommandTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.host = self.useFixture(fake_host.FakeHost())
        self.useFixture(
            fixtures.MonkeyPatch(
                'nova_priority.host.cgroups.ROOT', self.host.root
            )
        )
        self.file = self.host.root / 'use.csv'

    def forecast(self, content, encoding='utf-8'):
        self.file.write_text(content, encoding=encoding)
        return command.run(
            'forecast', '--history', self.file, '--cpus', 16, '-f', 'json'
        )

    def assert_refused(self, result, *parts):
        self.assertEqual((1, ''), (result.code, result.out), parts)
        self.assertEqual(1, len(result.err.splitlines()))
        for part in parts:
            self.assertIn(part, result.err)

    def test_file(self):
        result = self.forecast(text())
        self.assertEqual((0, ''), (result.code, result.err))
        self.assertEqual(
            {
                'cpus': 16,
                'lendable_cpus': 9,
                'pinned_cpus': None,
                'summary': '9 of 16 CPUs should be idle for 24 hours',
                'hours': 24,
            },
            result.json,
        )

    def test_a_short_history_needs_the_sizes(self):
        self.assert_refused(
            self.forecast(text(rows()[: rule.DAY])), "'web'", '1 days', 'vcpus'
        )
        for body in (rows()[: rule.DAY], []):
            found = self.forecast(text(['vCPUs,2,8.0', *body])).json
            self.assertEqual(6, found['lendable_cpus'])
            self.assertEqual(10, found['pinned_cpus'])
            self.assertIn('2 of 2 VMs', found['summary'])

    def test_a_column_without_samples_counts_and_is_named(self):
        result = self.forecast(text([*rows(), 'vcpus,,,4'], 'time,web,db,new'))
        self.assertEqual(5, result.json['lendable_cpus'])
        self.assertIn("no sample of 'new'", result.err)

    def test_more_vcpus_than_cpus_is_a_warning(self):
        result = self.forecast(text(['vcpus,16,8', *rows()]))
        self.assertIn('24 vCPUs', result.err)

    def test_a_bad_line_is_named_with_its_value(self):
        now = START + 600
        for row, value, cause in (
            (f'{now},busy,1', 'busy', 'not a number of CPUs'),
            (f'{now},45%,1', '45%', 'without a unit'),
            (f'{now},-1,1', '-1', '0 or more'),
            (f'{now},inf,1', 'inf', 'not a number'),
            (f'{now},1e999,1', '1e999', 'not a number'),
            (f'{now},1_0,1', '1_0', 'not a number'),
            (f'{now},"1,234",1', '1,234', 'decimals or thousands'),
            (f'{now},0,5,1,25', '1', 'has no name'),
            (f'{now},500,1', '500', 'millicores'),
            (f'{START},0.5,3', '3', 'line 2, which has the same time'),
            ('Total,1,1', 'Total', 'not a time'),
            (',1,1', '', 'not a time'),
            ('########,1,1', '########', 'not a time'),
            ('#VALUE!,1,1', '#VALUE!', 'not a time'),
            ('202403090010,1,1', '202403090010', 'not a time'),
            ('2024-02-30T00:00Z,1,1', '2024-02-30T00:00Z', 'not a time'),
            ('2024-03-09T25:00Z,1,1', '2024-03-09T25:00Z', 'not a time'),
            ('2024-03-09 00:10,1,1', '2024-03-09 00:10', 'no time zone'),
            ('vcpus,1.5,8', '1.5', 'not a count of vCPUs'),
            ('vcpus,0,8', '0', 'not a count of vCPUs'),
        ):
            self.assert_refused(
                self.forecast(with_row(row)), f'line 4: {value!r}', cause
            )

    def test_a_bad_file(self):
        for content, cause in (
            ('', 'no header'),
            ('\n'.join(rows()), 'no header'),
            (text([]), 'no rows'),
            (f'vcpus,2,8\n{text()}', "line 1: 'vcpus' is above the header"),
            (with_row(f'{START + 10**8},1,1'), 'line 4 is 1150 days later'),
            (text(header='time,db,db'), "line 1: 'db' heads two columns"),
            (text(header='time,web,Time'), "'Time' heads two columns"),
            (text(['vcpus,2,8', 'vcpus,2,4']), "line 3: '4' is a second size"),
            (text(rows(every=86400)), '24 hours apart'),
            (text(['45360.5,1,1']), "line 2: '45360.5' looks like a spread"),
            (text(['01/02/2024,1,1']), 'day or the month first'),
            (text(['13/02/2024,1,1', '02/14/2024,1,1']), 'mixes up days'),
            (text(['x' * 200000]), 'line 2'),
        ):
            self.assert_refused(self.forecast(content), str(self.file), cause)
        self.assert_refused(self.forecast(text(), 'utf-16'), 'CSV UTF-8')
        self.assert_refused(
            command.run('forecast', '--history', self.host.root, '--cpus', 1),
            'Is a directory',
        )

    def test_limits(self):
        for name in ('MAX_BYTES', 'MAX_VMS', 'MAX_ROWS', 'MAX_CELLS'):
            with fixtures.MockPatchObject(table, name, 1):
                self.assert_refused(self.forecast(text()), 'it has more than')

    def test_usage(self):
        for argv in (
            ['--history', 'x'],
            ['--cpus', 4],
            ['--history', 'x', '--cpus', 0],
        ):
            self.assertEqual(2, command.run('forecast', *argv).code)

    def report(self, enabled=True, missing=()):
        self.host.hold_lock(daemons.AGENT_LOCK)
        report = status.Report(
            enabled, 'its summary', [], list(missing), None, 0, 0, True
        )
        status.write(
            status.Status(
                'idle', {'forecast': report}, None, time.monotonic()
            ),
            self.host.root,
        )

    def test_this_host(self):
        promise.write(promise.Promise(12, 7, 8), self.host.root)
        self.report(missing=[resource.MissingFeature('x', 'Full.', 'Mend.')])
        result = command.run('forecast', '-f', 'json')
        self.assertEqual(
            [12, 7, 8, 'its summary', 24], list(result.json.values())
        )
        self.assertIn('Full. Mend.', result.err)

    def test_this_host_has_no_forecast(self):
        self.assert_refused(command.run('forecast'), 'that its agent runs')
        self.report(enabled=False)
        self.assert_refused(command.run('forecast'), 'cpu_dedicated_set')
