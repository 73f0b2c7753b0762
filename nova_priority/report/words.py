"""The figures as people read them, in the table and on the page alike."""

import datetime
from typing import List, NamedTuple, Optional, Sequence

from nova_priority.report import summary

UNKNOWN = 'unknown'
ESTIMATE_MARK = '~'


class Table(NamedTuple):
    headings: Sequence[str]
    rows: List[Sequence[str]]
    #: How many columns, from the left, hold text rather than numbers.
    text_columns: int


def moment(unix_time: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(unix_time, datetime.timezone.utc)


def period(report: summary.Summary) -> str:
    since, until = map(moment, report.period)
    return f'{since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC'


def name(text: str) -> str:
    """Spell out what a terminal would act on, or a page could not hold."""
    return ''.join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: Optional[float]) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 0.005:
        return '<0.01'
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f'{value:,.{digits}f}' if value % 1 else f'{value:,.0f}'


def lent(hours: Optional[float], is_estimate: bool) -> str:
    return ESTIMATE_MARK * is_estimate + number(hours)


def wait(figures: summary.Figures) -> str:
    percent = figures.high_wait_percent
    return UNKNOWN if percent is None else f'{number(percent)} %'


def project(borrowed: summary.Borrowed) -> str:
    return name(borrowed.project_name or borrowed.project or 'Unknown project')


def hosts(report: summary.Summary) -> Table:
    shown = report.hosts + [report.total] * (len(report.hosts) > 1)
    return Table(
        (
            *('Host', 'Data', 'Dedicated CPUs', 'Lendable CPUs', 'Ratio'),
            *('vCPUs to sell', 'At the lowest', 'CPU-hours lent', 'High wait'),
        ),
        [
            (
                'All hosts' if each.host is None else name(each.host),
                f'{each.coverage_percent:g} %',
                number(each.dedicated_cpus),
                number(each.lendable_cpus),
                '' if each.ratio is None else f'{each.ratio:g}',
                number(each.sellable_vcpus),
                number(each.sellable_vcpus_lowest),
                lent(each.lent_cpu_hours, each.lent_is_estimate),
                wait(each),
            )
            for each in shown
        ],
        text_columns=1,
    )


def projects(report: summary.Summary) -> Table:
    return Table(
        ('Project', 'Id', 'CPU-hours borrowed', 'Share'),
        [
            (
                project(each),
                name(each.project or ''),
                lent(each.lent_cpu_hours, each.lent_is_estimate),
                f'{each.share_percent:.1f} %',
            )
            for each in report.projects
        ],
        text_columns=2,
    )


def notes(report: summary.Summary) -> List[str]:
    key = [
        f'{ESTIMATE_MARK} marks an estimate.'
    ] * report.total.lent_is_estimate
    return key + report.notes
