"""The figures of a report. None means unknown, and is never shown as zero."""

import collections
import math
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence

from nova_priority import inventory
from nova_priority.report import history

#: In place of an id, for the time whose project is not known.
NO_PROJECT = ''

_HOUR = 3600
# A ten-thousandth of an hour is less than a second.
_DIGITS = 4


class Figures(NamedTuple):
    """Of one host, or of all. These are the fields of JSON and CSV."""

    #: None for all hosts together.
    host: Optional[str]
    coverage_percent: float
    dedicated_cpus: Optional[float]
    #: The forecast at the period's end, and what it allows at the ratio.
    lendable_cpus: Optional[float]
    ratio: Optional[float]
    sellable_vcpus: Optional[float]
    #: The same for the period's lowest forecast.
    sellable_vcpus_lowest: Optional[float]
    pinned_cpu_hours: Optional[float]
    lent_cpu_hours: Optional[float]
    lent_is_estimate: bool
    high_run_hours: float
    high_wait_hours: float
    #: As a share of run time.
    high_wait_percent: Optional[float]


class Borrowed(NamedTuple):
    project: Optional[str]
    project_name: Optional[str]
    lent_cpu_hours: float
    lent_is_estimate: bool
    share_percent: float


class Summary(NamedTuple):
    period: history.Period
    total: Figures
    hosts: List[Figures]
    #: The largest first.
    projects: List[Borrowed]
    #: What a reader must know to trust the figures.
    notes: List[str]


def summarise(past: history.History, ratio: Optional[float] = None) -> Summary:
    """:param ratio: to try in place of each host's own."""
    hosts = sorted(past.hosts, key=lambda each: each.name)
    rows = [_figures(each.name, [each], past.period, ratio) for each in hosts]
    total = _figures(None, hosts, past.period, ratio)
    notes = list(_notes(hosts, rows, total, ratio))
    return Summary(past.period, total, rows, _projects(past), notes)


def by_project(window: history.Window) -> Dict[str, float]:
    """Return a window's lent time in parts that add up to all of it."""
    rest = (window.lent or 0) - sum(window.projects.values())
    return {**window.projects, NO_PROJECT: max(rest, 0)}


def sum_known(values: Iterable[Optional[float]]) -> Optional[float]:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _hours(seconds: Optional[float]) -> Optional[float]:
    return None if seconds is None else round(seconds / _HOUR, _DIGITS)


def _whole(count: Optional[float]) -> Optional[int]:
    return None if count is None else int(count)


def _figures(
    name: Optional[str],
    hosts: Sequence[history.Host],
    period: history.Period,
    ratio: Optional[float],
) -> Figures:
    windows = [each for host in hosts for each in host.windows.values()]
    covered = sum(
        min(
            sum(each.covered for each in host.windows.values()), period.seconds
        )
        for host in hosts
    )
    ratios = {ratio or host.ratio for host in hosts} - {None}
    run = sum(each.high_run for each in windows)
    wait = sum(each.high_wait for each in windows)
    # We round down, so that a gap does not show as 100 %.
    per_mille = math.floor(1000 * covered / len(hosts) / period.seconds + 0.01)
    return Figures(
        host=name,
        coverage_percent=per_mille / 10,
        dedicated_cpus=_whole(sum_known(map(_dedicated_cpus, hosts))),
        lendable_cpus=_whole(sum_known(each.lendable_cpus for each in hosts)),
        ratio=ratios.pop() if len(ratios) == 1 else None,
        sellable_vcpus=sum_known(
            _sellable(each.lendable_cpus, ratio or each.ratio)
            for each in hosts
        ),
        sellable_vcpus_lowest=sum_known(
            _sellable(_lowest(each), ratio or each.ratio) for each in hosts
        ),
        pinned_cpu_hours=_hours(sum_known(each.pinned for each in windows)),
        lent_cpu_hours=_hours(sum_known(each.lent for each in windows)),
        lent_is_estimate=any(each.is_estimate for each in windows),
        high_run_hours=round(run / _HOUR, _DIGITS),
        high_wait_hours=round(wait / _HOUR, _DIGITS),
        high_wait_percent=round(100 * wait / run, 3) if run else None,
    )


def _dedicated_cpus(host: history.Host) -> Optional[float]:
    return host.windows[max(host.windows)].dedicated_cpus


def _lowest(host: history.Host) -> Optional[float]:
    if host.lendable_cpus is None:
        return None
    made = (each.lendable_cpus for each in host.windows.values())
    return min([host.lendable_cpus, *(n for n in made if n is not None)])


def _sellable(cpus: Optional[float], ratio: Optional[float]) -> Optional[int]:
    if cpus is None or ratio is None:
        return None
    return inventory.vcpus_for(cpus, ratio)


def _projects(past: history.History) -> List[Borrowed]:
    seconds: Dict[str, float] = collections.defaultdict(float)
    estimated = set()
    for host in past.hosts:
        for window in host.windows.values():
            for project, used in by_project(window).items():
                seconds[project] += used
                if window.is_estimate and used:
                    estimated.add(project)
    in_all = sum(seconds.values())
    return [
        Borrowed(
            project=project or None,
            project_name=past.project_names.get(project),
            lent_cpu_hours=round(used / _HOUR, _DIGITS),
            lent_is_estimate=project in estimated,
            share_percent=round(100 * used / in_all, 1),
        )
        for project, used in sorted(seconds.items(), key=lambda p: (-p[1], p))
        if _hours(used)
    ]


def _notes(
    hosts: Sequence[history.Host],
    rows: Sequence[Figures],
    total: Figures,
    ratio: Optional[float],
) -> Iterable[str]:
    def on(count: int) -> str:
        return (
            'this host'
            if len(hosts) == 1
            else f'{count} of {len(hosts)} hosts'
        )

    if total.coverage_percent < 100:
        yield (
            f'The data covers {total.coverage_percent:g} % of the period. '
            'Nothing is added for the rest.'
        )
    if ratio:
        yield f'The ratio {ratio:g} is a trial, and changes no host.'
    unknown = sum(row.sellable_vcpus is None for row in rows)
    if unknown:
        yield (
            f"There is no forecast for {on(unknown)} at the period's end. "
            'What can be sold there is unknown, and is in no total.'
        )
    if total.sellable_vcpus:
        yield (
            'The vCPUs to sell are an upper bound. The CPUs of a stopped '
            'pinned VM count as idle here, but nova-compute does not sell '
            'them. Each new VM also needs memory and disk.'
        )
    estimates = sum(row.lent_is_estimate for row in rows)
    if estimates:
        yield (
            f'The time lent is an estimate on {on(estimates)}. Only cgroup v1 '
            'counts time by CPU.'
        )
    older = sum(host.had_older_agent for host in hosts)
    if older:
        yield (
            f'An older agent ran on {on(older)}. For that time there are no '
            'projects and no use by pinned VMs, the time lent is estimated or '
            'left out, and a host scraped at two addresses counts twice.'
        )
    if total.high_wait_percent is not None:
        yield (
            'The wait of high VMs has other causes too, so lending cost them '
            'at most this much wait. Harm through shared caches is not in it.'
        )
