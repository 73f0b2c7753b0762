"""``nova-priority report``."""

import argparse
import pathlib
import textwrap
import time
from typing import Iterable, Tuple

from oslo_utils import timeutils

from nova_priority.cmd import base
from nova_priority.host import cgroups
from nova_priority.report import export
from nova_priority.report import history
from nova_priority.report import summary
from nova_priority.report import words

_DAY = 24 * 60 * 60
# Prometheus seldom keeps more, and a chart's dates have no year.
_MOST_DAYS = 366
# The other formats have one list of rows.
_IN_PARTS = ('table', 'json', 'yaml')


def _unix_time(text: str) -> int:
    try:
        # The library would read a number alone as a year, and more.
        if '-' in text:
            return int(timeutils.parse_isotime(text.strip()).timestamp())
    except (OverflowError, ValueError):
        pass
    raise argparse.ArgumentTypeError(
        f'{text!r} is not a time such as 2026-11-01 or 2026-11-01T08:00+01:00'
    )


def _period(args: argparse.Namespace) -> history.Period:
    now = int(time.time())
    until = now if args.until is None else args.until
    since = (
        until - round(args.days * _DAY) if args.since is None else args.since
    )
    period = history.Period(since, min(until, now))
    if since < 0 or period.seconds > _MOST_DAYS * _DAY:
        problem = f'last at most {_MOST_DAYS} days, and begin after 1970'
    elif period.seconds < history.SHORTEST_SECONDS:
        problem = 'begin at least five minutes before its end, and before now'
    else:
        return period
    raise base.UsageError(
        f'nova-priority report: the period must {problem}. Check --days, '
        '--since and --until.'
    )


class Report(base.Lister):
    """Show what lending gains, and what it costs the high VMs.

    It tells how many more vCPUs the forecast allows you to sell, how many
    CPU-hours low VMs used on dedicated CPUs, which projects used them, and how
    long high VMs waited. It needs only the agent, so you can run it before
    you turn mixing on.

    Run it as root on a compute host, or anywhere with --prometheus.
    """

    examples = """
        nova-priority report
        nova-priority report --days 30 --ratio 2 --html gain.html
        nova-priority report --prometheus $URL --since 2026-11-01 -f csv
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--prometheus',
            type=base.url,
            metavar='URL',
            help='Report on all hosts that this Prometheus scrapes, in place '
            'of this host.',
        )
        start = parser.add_mutually_exclusive_group()
        start.add_argument(
            '--days',
            type=base.positive,
            default=7,
            help='The length of the period (default: %(default)s).',
        )
        start.add_argument(
            '--since',
            type=_unix_time,
            metavar='TIME',
            help='When the period begins, in ISO 8601. The default zone is '
            'UTC, and a date alone means 00:00.',
        )
        parser.add_argument(
            '--until',
            type=_unix_time,
            metavar='TIME',
            help='When it ends. By default, and at the latest, now.',
        )
        parser.add_argument(
            '--ratio',
            type=base.low_ratio,
            help="Try this in place of each host's low_allocation_ratio.",
        )
        parser.add_argument(
            '--html',
            type=pathlib.Path,
            metavar='FILE',
            help='Also write the report to this file, as a page with charts.',
        )
        parser.add_argument(
            '--timeout',
            type=base.positive,
            default=120,
            metavar='SECONDS',
            help='How long to wait for each answer of Prometheus (default: '
            '%(default)s).',
        )

    def take_action(
        self, args: argparse.Namespace
    ) -> Tuple[base.Row, Iterable[base.Row]]:
        if args.formatter in _IN_PARTS and (args.columns or args.sort_columns):
            raise base.UsageError(
                'nova-priority report: --column and --sort-column need '
                '-f csv or -f value.'
            )
        past = self._read(args, _period(args))
        self._report = summary.summarise(past, args.ratio)
        if args.html:
            from nova_priority.report import page

            try:
                args.html.write_text(page.render(self._report, past), 'utf-8')
            except OSError as error:
                raise OSError(
                    f'Cannot write {args.html}: {error.strerror}.'
                ) from error
        return export.COLUMNS, export.rows(self._report)

    def produce_output(
        self,
        args: argparse.Namespace,
        names: base.Row,
        data: Iterable[base.Row],
    ) -> int:
        if args.formatter not in _IN_PARTS:
            return super().produce_output(args, names, data)
        if args.formatter == 'table':
            self._print_tables(args)
        else:
            fields = base.record(export.document(self._report))
            self.formatter.emit_one(*fields, self.app.stdout, args)
        return 0

    def _read(
        self, args: argparse.Namespace, period: history.Period
    ) -> history.History:
        if args.prometheus:
            base.require_extra('report', 'requests', 'requests')
            from nova_priority.report import cloud

            return cloud.read(args.prometheus, args.timeout, period)
        from nova_priority.report import local

        return local.read(cgroups.ROOT, self.load_config().host, period)

    def _print_tables(self, args: argparse.Namespace) -> None:
        report, stdout = self._report, self.app.stdout
        stdout.write(f'{words.period(report)}\n')
        for headings, rows, _ in words.hosts(report), words.projects(report):
            if rows:
                self.formatter.emit_list(headings, rows, stdout, args)
        for note in words.notes(report):
            stdout.write(f'{textwrap.fill(note, 79)}\n')
