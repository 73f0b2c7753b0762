"""The history of all hosts, from Prometheus."""

from typing import Dict, FrozenSet, Iterator, Tuple

from nova_priority import gain
from nova_priority import pressure
from nova_priority import prometheus
from nova_priority.report import history
from nova_priority.report import targets

_PREFIX = 'nova_priority_'
# Each window is probed this often for an agent that keeps no accounts.
_PROBES = 10
# There is a series for each project on each host, so we ask in parts.
_WINDOWS_AT_A_TIME = 24
# No figure of ours comes near this, and sums of larger ones could overflow.
_LARGEST = 1e15

_OVER_TIME = {
    gain.ACCOUNTED: 'increase',
    gain.LENT: 'increase',
    gain.PINNED: 'increase',
    gain.IS_ESTIMATE: 'max_over_time',
    gain.DEDICATED: 'max_over_time',
    gain.LENDABLE: 'min_over_time',
}
_OF_HIGH_VMS = {
    gain.HIGH_RUN: 'class_vcpu_run_seconds_total',
    gain.HIGH_WAIT: 'class_vcpu_wait_seconds_total',
}


def read(url: str, timeout: float, period: history.Period) -> history.History:
    """:raises PrometheusError: or NoReport, if it has no host's data."""
    reader = _Reader(url, timeout, period)
    reader.read_hosts()
    reader.read_final_state()
    reader.read_projects()
    hosts = list(targets.hosts(reader.targets.values(), period))
    if not hosts:
        raise history.NoReport(
            f'Prometheus at {url} has no metrics of our agents for this '
            'period. Have it scrape each agent every two minutes or more '
            'often, or choose another period.'
        )
    return history.History(period, hosts, reader.project_names())


def _take(labels: prometheus.Labels, name: str) -> str:
    """Remove one of the agent's labels, and return its value."""
    # Prometheus renames it if the target has a label of the same name.
    return labels.pop(f'exported_{name}', '') or labels.pop(name, '')


class _Reader:
    def __init__(
        self, url: str, timeout: float, period: history.Period
    ) -> None:
        self.targets: Dict[FrozenSet[Tuple[str, str]], targets.Target] = {}
        self._url, self._timeout = url, timeout
        step = period.seconds * 1000 // period.windows
        last = period.until * 1000
        # When each window ends, in milliseconds.
        self._ends = range(last - (period.windows - 1) * step, last + 1, step)
        self._window = f'[{step}ms]'

    def read_hosts(self) -> None:
        started = f'max_over_time({_PREFIX}{gain.STARTED}{self._window})'
        for labels, values in self._ask(started, self._ends):
            name = _take(labels, pressure.HOST_LABEL)
            self._store(labels, gain.STARTED, values).name = name
        for series, function in _OVER_TIME.items():
            query = f'{function}({_PREFIX}{series}{self._window})'
            for labels, values in self._ask(query, self._ends):
                self._store(labels, series, values)
        for series, metric in _OF_HIGH_VMS.items():
            high = f'{_PREFIX}{metric}{{priority="high"}}'
            query = f'increase({high}{self._window})'
            for labels, values in self._ask(query, self._ends):
                _take(labels, 'priority')
                self._store(labels, series, values)
        probe = self._ends.step // _PROBES
        older = (
            f'count_over_time(({_PREFIX}cpu_idle_seconds_total unless '
            f'{_PREFIX}{gain.ACCOUNTED})[{self._ends.step}ms:{probe}ms]) '
            f'* {probe / 1000}'
        )
        for labels, values in self._ask(older, self._ends):
            self._store(labels, targets.UNACCOUNTED, values)

    def read_final_state(self) -> None:
        for series in (gain.STARTED, gain.LENDABLE, gain.RATIO):
            for labels, values in self._ask(_PREFIX + series, self._ends[-1:]):
                if series == gain.STARTED:
                    _take(labels, pressure.HOST_LABEL)
                for value in values.values():
                    self._target(labels).final[series] = value

    def read_projects(self) -> None:
        query = f'increase({_PREFIX}{gain.PROJECT_LENT}{self._window}) > 0'
        for first in range(0, len(self._ends), _WINDOWS_AT_A_TIME):
            ends = self._ends[first : first + _WINDOWS_AT_A_TIME]
            for labels, values in self._ask(query, ends):
                project = _take(labels, gain.PROJECT_LABEL)
                projects = self._target(labels).projects
                for window, seconds in values.items():
                    projects[window][project] = seconds

    def project_names(self) -> Dict[str, str]:
        own = gain.PROJECT_LABEL, gain.PROJECT_NAME_LABEL
        kept = ', '.join(f'{name}, exported_{name}' for name in own)
        query = (
            f'max by ({kept}) '
            f'(max_over_time({_PREFIX}{gain.PROJECT_INFO}{self._window}))'
        )
        latest_last = sorted(
            self._ask(query, self._ends),
            key=lambda series: max(series[1], default=0),
        )
        named = ([_take(its, name) for name in own] for its, _ in latest_last)
        return {project: name for project, name in named if name}

    def _target(self, labels: prometheus.Labels) -> targets.Target:
        key = frozenset(labels.items())
        if key not in self.targets:
            self.targets[key] = targets.Target(labels)
        return self.targets[key]

    def _store(
        self, labels: prometheus.Labels, series: str, values: Dict[int, float]
    ) -> targets.Target:
        target = self._target(labels)
        for window, value in values.items():
            target.values[window][series] = value
        return target

    def _ask(
        self, query: str, ends: range
    ) -> Iterator[Tuple[prometheus.Labels, Dict[int, float]]]:
        """Yield the labels of each series, and its values by window."""
        answer = prometheus.query_range(self._url, query, ends, self._timeout)
        for labels, points in answer:
            labels.pop('__name__', None)
            yield labels, dict(self._place(*each, ends) for each in points)

    def _place(
        self, when: float, value: float, ends: range
    ) -> Tuple[int, float]:
        if not 0 <= value < _LARGEST:
            raise prometheus.PrometheusError(
                f'Prometheus at {self._url} sent {value} for a time or a '
                'number of CPUs. Check what else writes metrics that are '
                f'named {_PREFIX}*.'
            )
        if not (0 <= when < _LARGEST and round(when * 1000) in ends):
            raise prometheus.PrometheusError(
                f'Prometheus at {self._url} answered for other times than we '
                'asked for. If a cache in front of it aligns queries with '
                'their step, give the address of Prometheus itself.'
            )
        return self._ends.index(round(when * 1000)), value
