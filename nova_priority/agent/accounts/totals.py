"""The sums of the intervals: since the start, and for each step."""

from typing import Dict, Iterable, Mapping, NamedTuple

from nova_priority import gain
from nova_priority.agent.accounts import interval as intervals

#: The time of any further project counts only in the host's total.
MOST_PROJECTS = 500
#: How long a project stays in the metrics after its last low VM has left.
LINGER_SECONDS = 3600


class Borrower(NamedTuple):
    name: str
    seconds: float
    #: When it last had a low VM, by the monotonic clock.
    seen: float


def borrowers(
    known: Mapping[str, Borrower],
    present: Iterable[gain.Project],
    borrowed: Mapping[gain.Project, float],
    now: float,
) -> Dict[str, Borrower]:
    """Return each project's total by its id, after one more interval.

    :param present: the projects of the low VMs.
    """
    found = {
        key: each
        for key, each in known.items()
        if now - each.seen < LINGER_SECONDS
    }
    for project in present:
        last = found.get(project.id)
        if last or len(found) < MOST_PROJECTS:
            name, seconds, _ = last or Borrower('', 0.0, now)
            found[project.id] = Borrower(
                project.name or name, seconds + borrowed.get(project, 0), now
            )
    return found


def as_series(interval: intervals.Interval) -> Dict[str, float]:
    return {
        gain.ACCOUNTED: interval.seconds,
        gain.LENT: interval.lent,
        gain.PINNED: interval.pinned,
        gain.IS_ESTIMATE: float(interval.is_estimate),
        gain.HIGH_RUN: interval.high.run,
        gain.HIGH_WAIT: interval.high.wait,
        **{gain.series_of(p): used for p, used in interval.projects.items()},
    }


def merge(
    earlier: Mapping[str, float], later: Mapping[str, float]
) -> Dict[str, float]:
    """Return the series of two parts of one step as those of the whole."""
    merged = {**earlier, **later}
    for name in earlier.keys() & later.keys():
        if name == gain.IS_ESTIMATE:
            merged[name] = max(earlier[name], later[name])
        elif name not in gain.GAUGES:
            merged[name] = earlier[name] + later[name]
    return merged
