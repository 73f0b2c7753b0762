"""The history of this host, from the agent's own file."""

import collections
import math
import pathlib
from typing import Dict, List, Optional

from nova_priority import gain
from nova_priority.host import accounts
from nova_priority.host import series
from nova_priority.report import history

# The agent saves a step when the next has begun, so the last may be missing.
_RECENT_STEPS = 3

_Series = Dict[str, List[Optional[float]]]


def read(
    root: pathlib.Path, name: str, period: history.Period
) -> history.History:
    """A step counts for the window in which it begins.

    :raises NoReport: if the file has nothing for the period.
    :raises StoreError: if it cannot be read.
    """
    store = accounts.store(root)
    windows = {}
    names: Dict[str, str] = {}
    for number in range(period.windows):
        # Short reads hold the file's lock briefly, and need little memory.
        steps = range(*(_step_at(period.edge(number + n)) for n in (0, 1)))
        found = store.read(steps)
        if sum(_values(found, gain.ACCOUNTED)):
            windows[number] = _window(found)
            names.update(_project_names(found))
    if not windows:
        raise history.NoReport(
            f'{store.path} has nothing for this period. The agent adds to it '
            f'every five minutes, and keeps {accounts.DAYS} days. For the '
            'whole cloud, give --prometheus.'
        )
    end = _step_at(period.until)
    recent = store.read(range(end - _RECENT_STEPS, end))
    host = history.Host(
        name,
        windows,
        _at_the_end(recent, gain.LENDABLE),
        _at_the_end(recent, gain.RATIO),
    )
    return history.History(period, [host], names)


def _step_at(unix_time: float) -> int:
    """Return the first step that begins at this time or later."""
    return math.ceil(unix_time / series.STEP_SECONDS)


def _values(found: _Series, name: str) -> List[float]:
    return [value for value in found.get(name, ()) if value is not None]


def _last_index(values: List[Optional[float]]) -> int:
    return max(n for n, value in enumerate(values) if value is not None)


def _at_the_end(found: _Series, name: str) -> Optional[float]:
    """Return a series' value in the last step that the agent saved."""
    if gain.ACCOUNTED not in found or name not in found:
        return None
    return found[name][_last_index(found[gain.ACCOUNTED])]


def _project_names(found: _Series) -> Dict[str, str]:
    in_order = sorted(found, key=lambda name: _last_index(found[name]))
    projects = filter(None, map(gain.project_of, in_order))
    return {each.id: each.name for each in projects if each.name}


def _window(found: _Series) -> history.Window:
    projects: Dict[str, float] = collections.defaultdict(float)
    for name in found:
        project = gain.project_of(name)
        if project:
            projects[project.id] += sum(_values(found, name))
    return history.Window(
        covered=sum(_values(found, gain.ACCOUNTED)),
        dedicated_cpus=max(_values(found, gain.DEDICATED), default=None),
        pinned=sum(_values(found, gain.PINNED)),
        lent=sum(_values(found, gain.LENT)),
        is_estimate=any(_values(found, gain.IS_ESTIMATE)),
        projects=dict(projects),
        high_run=sum(_values(found, gain.HIGH_RUN)),
        high_wait=sum(_values(found, gain.HIGH_WAIT)),
        lendable_cpus=min(_values(found, gain.LENDABLE), default=None),
    )
