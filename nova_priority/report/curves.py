"""What the charts show: for each window, a sum over the hosts."""

from typing import Callable, List, Optional, Sequence

from nova_priority.report import history
from nova_priority.report import summary

#: A value for each window. None is a gap.
Curve = List[Optional[float]]

_Measure = Callable[[history.Window], Optional[float]]


def dedicated(past: history.History) -> Curve:
    return _add_up(past, lambda its: its.dedicated_cpus)


def pinned(past: history.History) -> Curve:
    return _add_up(past, lambda its: _cpus(its.pinned, its))


def lent_beside_pinned(past: history.History) -> Curve:
    """Leave out the hosts that ``dedicated`` and ``pinned`` do not know."""
    return _add_up(
        past, lambda its: None if its.pinned is None else _cpus(its.lent, its)
    )


def lendable(past: history.History) -> Curve:
    return _add_up(past, lambda its: its.lendable_cpus)


def left_idle(past: history.History) -> Curve:
    """Return the dedicated CPUs that pinned VMs did not use.

    Hosts without a forecast would make that of the others look safer than it
    is, so they count only where no host has one.
    """

    def idle(its: history.Window) -> Optional[float]:
        if its.dedicated_cpus is None or its.pinned is None:
            return None
        return max(its.dedicated_cpus - its.pinned / its.covered, 0)

    with_forecast = _add_up(
        past, lambda its: None if its.lendable_cpus is None else idle(its)
    )
    return [
        of_all if of_some is None else of_some
        for of_some, of_all in zip(with_forecast, _add_up(past, idle))
    ]


def borrowed_by(past: history.History, project: str) -> Curve:
    def measure(its: history.Window) -> Optional[float]:
        if its.lent is None:
            return None
        return _cpus(its.projects.get(project, 0), its)

    return _add_up(past, measure)


def borrowed_by_others(past: history.History, named: Sequence[str]) -> Curve:
    def measure(its: history.Window) -> Optional[float]:
        if its.lent is None:
            return None
        rest = its.lent - sum(its.projects.get(each, 0) for each in named)
        return _cpus(max(rest, 0), its)

    return _add_up(past, measure)


def wait_percent(past: history.History) -> Curve:
    runs = _add_up(past, lambda its: its.high_run)
    waits = _add_up(past, lambda its: its.high_wait)
    return [
        100 * (wait or 0) / run if run else None
        for run, wait in zip(runs, waits)
    ]


def _cpus(seconds: Optional[float], window: history.Window) -> Optional[float]:
    return None if seconds is None else seconds / window.covered


def _add_up(past: history.History, measure: _Measure) -> Curve:
    return [
        summary.sum_known(
            measure(host.windows[number])
            for host in past.hosts
            if number in host.windows
        )
        for number in range(past.period.windows)
    ]
