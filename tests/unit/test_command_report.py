"""``nova-priority report``, on a host's file and on replies of a stand-in.

tests/e2e has the real Prometheus.
"""

import csv
import http.server
import io
import json
import pathlib
import re
import threading
import time
import urllib.parse

import fixtures
from lxml import html
import testtools

from nova_priority import gain
from nova_priority.host import accounts
from nova_priority.host import cgroups
from nova_priority.host import series
from nova_priority.report import curves
from nova_priority.report import history
from nova_priority.report import summary
from nova_priority.report import targets
from tests import command

#: 2027-01-15 08:00 UTC.
NOW = 1800000000
HOSTILE = '=<script>alert("x")</script>;@a\x1b[2J\n\u202e'


class ReportTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.patch(cgroups, 'ROOT', self.root)
        self.patch(time, 'time', lambda: NOW)
        self.config = self.root / 'nova.conf'
        self.config.write_text('[DEFAULT]\nhost = cn1\n')

    def run_report(self, *argv):
        return command.run('--config-file', self.config, 'report', *argv)

    def report(self, *argv):
        result = self.run_report(*argv)
        self.assertEqual((0, ''), (result.code, result.err))
        return result

    def assert_refused(self, code, words, *argv):
        result = self.run_report(*argv)
        self.assertEqual((code, ''), (result.code, result.out))
        self.assertIn(words, result.err)


class HostTest(ReportTest):
    def store(self, hours_ago, hours, name='web', **changes):
        """Store hours in which a project borrows 2 CPUs, and others 1."""
        first = series.step_of(NOW - hours_ago * 3600)
        values = {
            gain.ACCOUNTED: 300,
            gain.LENT: 900,
            gain.series_of(gain.Project('p1', name)): 600,
            gain.PINNED: 1200,
            gain.HIGH_RUN: 1000,
            gain.HIGH_WAIT: 5,
            gain.IS_ESTIMATE: 0,
            gain.DEDICATED: 12,
            gain.LENDABLE: 7,
            gain.RATIO: 1,
            **changes,
        }
        known = {key: v for key, v in values.items() if v is not None}
        steps = range(first, first + hours * 12)
        accounts.store(self.root).add(dict.fromkeys(steps, known))

    def total(self, *argv):
        return self.report(*argv, '-f', 'json').json['total']

    def page(self, *argv):
        self.report(*argv, '--html', self.root / 'page.html')
        return html.parse(str(self.root / 'page.html')).getroot()

    def test_table(self):
        self.store(24, 12, lendable_cpus=3)
        self.store(12, 12)
        text = self.report('--days=2', '--ratio=2.5').out
        self.assertIn('2027-01-13 08:00 to 2027-01-15 08:00 UTC', text)
        self.assertEqual(
            [
                ['cn1', '50 %', '12', '7', '2.5', '17', '7', '72', '0.50 %'],
                ['web', 'p1', '48', '66.7 %'],
                ['Unknown project', '', '24', '33.3 %'],
            ],
            [
                [cell.strip() for cell in line.split('|')[1:-1]]
                for line in text.splitlines()
                if line.startswith('|') and '%' in line
            ],
        )
        self.assertIn('covers 50 % of the period', text)
        self.assertNotIn('estimate', text)

    def test_periods_that_meet_count_each_step_once(self):
        self.store(24, 24)
        for middle in ('2027-01-15', '2027-01-15T02:02:07+01:00'):
            parts = (
                self.total('--until', middle),
                self.total('--since', middle),
            )
            self.assertEqual(72, sum(p['lent_cpu_hours'] for p in parts))
        self.assertEqual(
            24, self.total('--since=2027-01-15')['lent_cpu_hours']
        )

    def test_future_is_not_a_gap(self):
        self.store(24, 24)
        total = self.total('--since=2027-01-15', '--until=2027-02-01')
        self.assertEqual(100, total['coverage_percent'])

    def test_forecast_that_has_ended_is_unknown_everywhere(self):
        self.store(24, 23)
        self.assertIsNone(self.total('--ratio=2')['sellable_vcpus'])
        self.store(1, 1, lendable_cpus=None)
        self.assertIsNone(self.total()['sellable_vcpus'])
        self.assertIsNone(self.total()['sellable_vcpus_lowest'])
        self.assertIn('unknown', self.report().out)
        for row in csv.DictReader(io.StringIO(self.report('-fcsv').out)):
            self.assertEqual('', row['sellable_vcpus'])
        self.assertEqual('unknown', self.page().findtext('.//strong'))

    def test_forecast_of_nothing_is_zero(self):
        self.store(1, 1, lendable_cpus=0)
        self.assertEqual(0, self.total()['sellable_vcpus'])

    def test_no_high_vm_is_not_no_wait(self):
        self.store(1, 1, **{gain.HIGH_RUN: 0, gain.HIGH_WAIT: 0})
        self.assertIsNone(self.total()['high_wait_percent'])
        self.assertIn('There is no data', self.page().text_content())

    def test_one_estimated_hour_marks_every_output(self):
        self.store(2, 1, cpu_lent_is_estimate=1)
        self.store(1, 1)
        self.assertIn('| ~6 ', self.report().out)
        self.assertIn('| ~4 ', self.report().out)
        self.assertIs(True, self.total()['lent_is_estimate'])
        rows = csv.DictReader(io.StringIO(self.report('-fcsv').out))
        self.assertEqual(['True'] * 4, [r['lent_is_estimate'] for r in rows])
        self.assertIn('~6', self.page().xpath('//strong/text()'))

    def test_renamed_project_is_one_with_its_last_name(self):
        self.store(3, 1, 'old')
        self.store(2, 1, 'new')
        self.store(1, 1, '')
        for days in (1, 300):
            found = self.report('-fjson', '--days', days).json['projects'][0]
            self.assertEqual(['p1', 'new', 6], list(found.values())[:3])

    def test_a_name_is_only_text(self):
        self.store(1, 1, HOSTILE)
        found = self.report('-fjson').json['projects'][0]
        self.assertEqual(HOSTILE, found['project_name'])
        for form in ('table', 'csv', 'value'):
            text = self.report('-f', form).out
            self.assertTrue(text.replace('\n', '').isprintable(), text)
        for separator in ',;':
            text = io.StringIO(self.report('-fcsv').out)
            rows = list(csv.reader(text, delimiter=separator))
            self.assertEqual(5, len(rows))
            starts = {cell[:1] for row in rows for cell in row}
            self.assertEqual(set(), starts & set('=+-@'))
        page = self.page()
        self.assertIn('<script>alert("x")</script>', page.text_content())
        self.assertEqual([], page.xpath('//script | //@src | //@href'))

    def test_charts_are_to_scale_and_leave_gaps_empty(self):
        self.store(24, 6)
        self.store(6, 6)
        use, *others = self.page('--days=1').iter('svg')
        self.assertEqual(3, len(others))
        axis = {t.text: float(t.get('y')) for t in use.iter('text')}

        def cpus(shape):
            heights = map(float, re.findall(r',(\S+)', shape.get('points')))
            scale = 10 / (axis['0'] - axis['10'])
            return sorted({round((axis['0'] - y) * scale) for y in heights})

        self.assertEqual(
            [[0, 4], [0, 4], [4, 7], [4, 7], [12], [12]],
            list(map(cpus, use.iter('polygon', 'polyline'))),
        )

    def test_errors_name_their_cause(self):
        self.assert_refused(1, 'has nothing for this period')
        self.store(1, 1)
        self.assert_refused(1, 'Cannot write', '--html', self.root / 'no/page')
        for words, *argv in (
            ('is not a time', '--since=yesterday'),
            ('is not a time', '--until=2026'),
            ('before now', '--since=2027-02-01'),
            ('before its end', '--since=2027-01-02', '--until=2027-01-01'),
            ('five minutes', '--days=0.001'),
            ('at most 366 days', '--days=1000'),
            ('not allowed with', '--days=1', '--since=2027-01-01'),
            ('above 0', '--ratio=nan'),
            ('is not a URL', '--prometheus=prometheus:9090'),
            ('need -f csv', '-c', 'host'),
        ):
            self.assert_refused(2, words, *argv)
        accounts.store(self.root).path.write_text('damaged' * 99)
        self.assert_refused(1, 'is damaged')


class TargetsTest(testtools.TestCase):
    PERIOD = history.Period(0, 4 * 300)

    def target(self, address, windows, name='cn1', started=1, **changes):
        """In each window, it lends an hour."""
        target = targets.Target({'instance': address})
        target.name = name
        for window in windows:
            target.values[window] = {
                gain.ACCOUNTED: 300,
                gain.STARTED: started,
                gain.LENT: 3600,
                gain.IS_ESTIMATE: 0,
                **changes,
            }
        return target

    def summarise(self, *scraped):
        hosts = list(targets.hosts(scraped, self.PERIOD))
        return summary.summarise(history.History(self.PERIOD, hosts, {}))

    def lent(self, *scraped):
        hosts = self.summarise(*scraped).hosts
        return {each.host: each.lent_cpu_hours for each in hosts}

    def test_overlapping_targets_fill_each_others_gaps(self):
        found = self.lent(
            self.target('a', [0, 1, 2]), self.target('b', [2, 3])
        )
        self.assertEqual({'cn1': 4}, found)

    def test_restart_at_a_new_address_is_the_same_host(self):
        before = self.target('a', [0, 1])
        after = self.target('b', [1, 2], started=2)
        for each in (before, after):
            each.values[1][gain.ACCOUNTED] = 160
        self.assertEqual(['cn1'], list(self.lent(before, after)))

    def test_namesakes_that_run_at_once_are_two_hosts(self):
        self.assertEqual(
            {'cn1 (instance=a)': 2, 'cn1 (instance=b)': 1},
            self.lent(
                self.target('a', [0, 1]), self.target('b', [1], started=2)
            ),
        )

    def test_projects_add_up_to_the_host(self):
        target = self.target('a', [0, 1])
        target.projects.update({0: {'p': 3000, 'q': 1000}, 1: {'p': 1800}})
        self.assertEqual(
            [('p', 1.25), (None, 0.5), ('q', 0.25)],
            [
                (each.project, each.lent_cpu_hours)
                for each in self.summarise(target).projects
            ],
        )

    def test_each_host_sells_whole_vcpus_at_its_own_ratio(self):
        hosts = [self.target(name, [3], name) for name in 'abc']
        hosts[0].final = {gain.LENDABLE: 3, gain.RATIO: 1.5}
        hosts[1].final = {gain.LENDABLE: 1, gain.RATIO: 2.5}
        report = self.summarise(*hosts)
        self.assertEqual(
            [4, 2, None, 6],
            [each.sellable_vcpus for each in [*report.hosts, report.total]],
        )
        self.assertIsNone(report.total.ratio)
        self.assertIn('no forecast for 1 of 3 hosts', ' '.join(report.notes))

    def test_forecast_is_charted_against_the_same_hosts(self):
        use = {gain.DEDICATED: 12, gain.PINNED: 600}
        scraped = [self.target(name, [0, 1], name, **use) for name in 'ab']
        scraped[0].values[1][gain.LENDABLE] = 8
        hosts = list(targets.hosts(scraped, self.PERIOD))
        past = history.History(self.PERIOD, hosts, {})
        self.assertEqual([None, 8, None, None], curves.lendable(past))
        self.assertEqual([20, 10, None, None], curves.left_idle(past))

    def test_agent_of_the_first_release_has_lent_an_unknown_time(self):
        first = targets.Target({'instance': 'first'})
        first.values[0] = {targets.UNACCOUNTED: 300}
        self.assertEqual(
            {'cn1': 1, 'first': None}, self.lent(first, self.target('a', [0]))
        )


class BadReplyTest(ReportTest):
    def assert_reply_refused(self, words, reply, status=200):
        """:param reply: makes the answer from a query's first time."""

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                (start,) = urllib.parse.parse_qs(self.path)['start']
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply(float(start))).encode())

        self.useFixture(fixtures.EnvironmentVariable('no_proxy', '127.0.0.1'))
        with http.server.HTTPServer(('127.0.0.1', 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            try:
                url = f'http://127.0.0.1:{server.server_port}'
                result = self.run_report('--prometheus', url)
            finally:
                server.shutdown()
        self.assertEqual((1, ''), (result.code, result.out))
        self.assertIn(words, result.err)

    def test_impossible_values_and_times(self):
        def reply(value, late=0):
            return lambda start: {
                'data': {
                    'result': [
                        {'metric': {}, 'values': [[start + late, value]]}
                    ]
                }
            }

        for value in ('NaN', '+Inf', '-1', '1e300'):
            self.assert_reply_refused('for a time or a number', reply(value))
        for late in (1, -3600, 1e9, float('nan')):
            self.assert_reply_refused('for other times', reply('1', late))
        self.assert_reply_refused('did not send the result', reply(None))

    def test_empty_partial_and_refused(self):
        empty = {'data': {'result': []}}
        for words, answer, status in (
            ('has no metrics of our agents', empty, 200),
            (
                'partial answer',
                {**empty, 'warnings': ['a store is down']},
                200,
            ),
            ('partial answer', {**empty, 'isPartial': True}, 200),
            ('did not send the result', {'status': 'error'}, 200),
            ('max-samples', {'status': 'error'}, 422),
        ):
            self.assert_reply_refused(words, lambda _, a=answer: a, status)
