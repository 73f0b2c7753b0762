"""Turn what Prometheus scraped into hosts, each counted once.

Two jobs, two addresses or two replicas of Prometheus make several targets of
one host, at the same time or one after the other.
"""

import collections
import operator
from typing import Dict, Iterable, Iterator, List, Optional

from nova_priority import gain
from nova_priority.report import history

#: The seconds for which a target's agent kept no accounts.
UNACCOUNTED = 'unaccounted'


class Target:
    """The series that share their labels, but for the agent's own ones."""

    def __init__(self, labels: Dict[str, str]) -> None:
        self.labels = labels
        self.address = labels.get('instance', '')
        #: The host's name in Nova, which an older agent does not give.
        self.name = ''
        #: By window, the value of each series.
        self.values: Dict[int, Dict[str, float]]
        self.values = collections.defaultdict(dict)
        #: By window, the time that each project borrowed.
        self.projects: Dict[int, Dict[str, float]]
        self.projects = collections.defaultdict(dict)
        #: The value of each gauge at the period's end.
        self.final: Dict[str, float] = {}

    def get(self, window: int, name: str) -> Optional[float]:
        return self.values.get(window, {}).get(name)

    def covered(self, window: int) -> float:
        names = gain.ACCOUNTED, UNACCOUNTED
        return sum(self.get(window, name) or 0.0 for name in names)


def hosts(
    targets: Iterable[Target], period: history.Period
) -> Iterator[history.Host]:
    length = period.seconds / period.windows
    for name, namesakes in _by_name(list(targets)).items():
        groups: List[List[Target]] = []
        for target in namesakes:
            for group in groups:
                if not any(_differ(target, each, length) for each in group):
                    group.append(target)
                    break
            else:
                groups.append([target])
        for group in groups:
            shown = name if len(groups) == 1 else _with_labels(name, group[0])
            host = _host(shown, group, length)
            if host.windows:
                yield host


def _by_name(targets: List[Target]) -> Dict[str, List[Target]]:
    names = {each.address: each.name for each in targets if each.name}
    found = collections.defaultdict(list)
    for each in targets:
        found[each.name or names.get(each.address, each.address)].append(each)
    return found


def _differ(one: Target, other: Target, length: float) -> bool:
    """Tell whether two agents ran at once, as in two regions of a cloud."""
    at_once = False
    for window in one.values.keys() & other.values.keys():
        starts = [each.get(window, gain.STARTED) for each in (one, other)]
        if None in starts:
            continue
        if starts[0] == starts[1]:
            return False
        # The margin is for what Prometheus adds to each end of a series.
        at_once |= one.covered(window) + other.covered(window) > 1.5 * length
    return at_once


def _with_labels(name: str, target: Target) -> str:
    pairs = ', '.join(map('='.join, sorted(target.labels.items())))
    return f'{name} ({pairs})'


def _host(name: str, targets: List[Target], length: float) -> history.Host:
    windows = {}
    had_older_agent = False
    for number in sorted({n for each in targets for n in each.values}):
        best = max(targets, key=operator.methodcaller('covered', number))
        if best.covered(number):
            windows[number] = _window(best, number, length)
            had_older_agent |= bool(best.get(number, UNACCOUNTED))
    # A target that has gone may linger, so we take the agent that began last.
    final = max(
        (each.final for each in targets),
        key=lambda values: values.get(gain.STARTED, 0),
    )
    return history.Host(
        name,
        windows,
        final.get(gain.LENDABLE),
        final.get(gain.RATIO),
        had_older_agent,
    )


def _window(target: Target, number: int, length: float) -> history.Window:
    values = target.values[number]
    lent = values.get(gain.LENT)
    projects = target.projects.get(number, {})
    # Prometheus extrapolates each series by itself, and parts must not exceed
    # their whole.
    excess = sum(projects.values()) > (lent or 0)
    scale = (lent or 0) / sum(projects.values()) if excess else 1
    is_exact = values.get(gain.IS_ESTIMATE) == 0 and UNACCOUNTED not in values
    return history.Window(
        covered=min(target.covered(number), length),
        dedicated_cpus=values.get(gain.DEDICATED),
        pinned=values.get(gain.PINNED),
        lent=lent,
        is_estimate=lent is not None and not is_exact,
        projects={key: used * scale for key, used in projects.items()},
        high_run=values.get(gain.HIGH_RUN, 0.0),
        high_wait=values.get(gain.HIGH_WAIT, 0.0),
        lendable_cpus=values.get(gain.LENDABLE),
    )
