"""``nova-priority report``, on a real Prometheus and on a real agent."""

import json
import time

from nova_priority import gain
from nova_priority.report import words
from tests.e2e import base
from tests.e2e import test_agent_host
from tests.e2e import test_monitoring
from tools.cloud import guest
from tools.cloud import prometheus

HOURS = 2
SCRAPE_SECONDS = 30


def run_report(box, *argv):
    done = box.run('nova-priority', *argv, '-f', 'json')
    return json.loads(done.stdout)


class Scrapes:
    """The samples of some hours, in the form that Prometheus can load."""

    def __init__(self):
        # Prometheus stores two hours in a block, and each takes time to make.
        self.until = int(time.time()) // 7200 * 7200 - 7200
        self.since = self.until - HOURS * 3600
        self.lines = []

    def add(self, target, metric, value, hours=(0, HOURS), **labels):
        """:param value: a number, or a function of the seconds gone by."""
        pairs = ','.join(f'{k}="{v}"' for k, v in {**target, **labels}.items())
        first, last = (round(each * 3600) for each in hours)
        for at in range(first + 7, last, SCRAPE_SECONDS):
            number = value(at) if callable(value) else value
            series = f'nova_priority_{metric}{{{pairs}}}'
            self.lines.append(f'{series} {number} {self.since + at}\n')

    def older_agent(self, target, hours=(0, HOURS), uptime=float):
        """It lends 3 CPUs, and 2 high vCPUs wait for 1 % of their time."""
        for metric, rate, labels in (
            ('cpu_idle_seconds_total', 1, {}),
            (gain.LENT, 3, {}),
            ('class_vcpu_run_seconds_total', 2, {'priority': 'high'}),
            ('class_vcpu_wait_seconds_total', 0.02, {'priority': 'high'}),
            ('class_vcpu_wait_seconds_total', 9, {'priority': 'low'}),
        ):
            self.count(target, metric, rate, hours, uptime, **labels)

    def agent(self, target, name, hours=(0, HOURS), uptime=float, started=1):
        """Project a borrows 2 of the 3 CPUs, and project b the other."""
        self.older_agent(target, hours, uptime)
        self.count(target, gain.ACCOUNTED, 1, hours, uptime)
        self.count(target, gain.PINNED, 4, hours, uptime)
        self.add(target, gain.STARTED, started, hours, nova_host=name)
        self.add(target, gain.IS_ESTIMATE, 0, hours)
        self.add(target, gain.DEDICATED, 12, hours)
        self.add(target, gain.RATIO, 1.5, hours)
        label = 'exported_project' if 'project' in target else 'project'
        for project, rate in (('a', 2), ('b', 1)):
            its = {label: project}
            self.count(target, gain.PROJECT_LENT, rate, hours, uptime, **its)
            its['project_name'] = project.upper()
            self.add(target, gain.PROJECT_INFO, 1, hours, **its)

    def count(self, target, metric, rate, hours, uptime, **labels):
        self.add(target, metric, lambda at: rate * uptime(at), hours, **labels)


class CloudTest(base.TestCase):
    PROGRAMS = prometheus.PROGRAMS

    def test_each_host_counts_once_whatever_happened_to_it(self):
        def target(address, **labels):
            return {'job': 'nova-priority', 'instance': address, **labels}

        def forecast(at):
            return 1 if 1000 < at < 1100 else 5

        scrapes = Scrapes()
        for each in (target('1'), target('1', job='too'), target('alias')):
            scrapes.agent(each, 'thrice')
            scrapes.add(each, gain.LENDABLE, forecast)
        scrapes.agent(target('2'), 'restarts', uptime=lambda at: at % 2527)
        scrapes.add(target('2'), gain.LENDABLE, 3)
        scrapes.agent(target('3', project='ops'), 'retired', (0, 1))
        scrapes.add(target('3', project='ops'), gain.LENDABLE, 9, (0, 1))
        scrapes.older_agent(target('4'), (0, 1))
        scrapes.agent(target('4'), 'upgraded', (1, 2), lambda at: at - 3600)
        scrapes.older_agent(target('old:9847'))
        scrapes.older_agent(target('old:9847', job='too'))

        box = self.make_sandbox()
        server = prometheus.Prometheus(box)
        server.backfill(''.join(scrapes.lines))
        server.start()
        report = run_report(
            box,
            *('report', f'--prometheus={prometheus.URL}'),
            f'--since={words.moment(scrapes.since).isoformat()}',
            f'--until={words.moment(scrapes.until).isoformat()}',
            f'--html={box.directory}/page.html',
        )

        rows = {
            row['host']: row for row in [*report['hosts'], report['total']]
        }
        expected = {
            # Coverage, hours lent, estimate, vCPUs to sell now and at least.
            'old:9847': (100, 6, True, None, None),
            'restarts': (100, 6, False, 4, 4),
            'retired': (50, 3, False, None, None),
            'thrice': (100, 6, False, 7, 1),
            'upgraded': (100, 6, True, None, None),
            None: (90, 27, True, 11, 5),
        }
        self.assertEqual(list(expected), list(rows))
        for name, (coverage, lent, *exact) in expected.items():
            row = rows[name]
            # Each restart loses the time since the last scrape.
            self.assertAlmostEqual(coverage, row['coverage_percent'], delta=1)
            self.assertAlmostEqual(lent, row['lent_cpu_hours'], delta=0.08)
            self.assertEqual(1, row['high_wait_percent'])
            fields = 'lent_is_estimate sellable_vcpus sellable_vcpus_lowest'
            self.assertEqual(exact, [row[n] for n in fields.split()], name)
        self.assertEqual(
            [('A', 12), (None, 9), ('B', 6)],
            [
                (each['project_name'], round(each['lent_cpu_hours'] * 5) / 5)
                for each in report['projects']
            ],
        )
        self.assertIn('older agent ran on 2 of 5', ' '.join(report['notes']))
        self.assertIn('<svg', (box.directory / 'page.html').read_text())


class HostTest(base.TestCase):
    def boot(self, host, project, cpu):
        vm = guest.boot(host.daemon, project, test_agent_host.LOW, str(cpu))
        test_monitoring.set_project(vm, project)
        return vm

    def test_only_time_on_the_dedicated_cpu_is_lent(self):
        box = self.make_sandbox(favoured=True)
        host = test_agent_host.Host(box)
        borrower = self.boot(host, 'borrower', host.dedicated)
        self.boot(host, 'sharer', host.shared)

        def used():
            return borrower.domain.info()[4] / 1e9

        before_start = used()
        host.agent.start()
        after_start = used()
        host.agent.process.wait_until(
            lambda: used() > after_start + 2, 'the guest to work'
        )
        before_stop = used()
        host.agent.stop()
        after_stop = used()
        # A step counts if it began before the second in which the period ends.
        time.sleep(time.time() % 300 < 1)
        report = run_report(
            box, f'--config-file={host.agent.config_file}', 'report'
        )

        is_v2 = 'cpuacct' not in host.partitions.mounts.controllers
        self.assertEqual(is_v2, report['total']['lent_is_estimate'])
        hours = {
            p['project_name']: p['lent_cpu_hours'] for p in report['projects']
        }
        self.assertEqual(['BORROWER'], list(hours))
        # The report rounds to 0.36 s.
        for lent in (hours['BORROWER'], report['total']['lent_cpu_hours']):
            self.assertLess(lent * 3600, after_stop - before_start + 0.2)
            self.assertGreater(lent * 3600, before_stop - after_start - 0.3)
