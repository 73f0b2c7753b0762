"""The rule that promises idle CPUs for the next 24 hours.

It reserves what the VMs have used together in all but their rarest peaks.
Recent steps weigh more than old ones, and those of the coming day of the week
weigh most. The constants were chosen on one month of real traces: see the
benchmark in the manual before you change them.
"""

import math
import operator
from typing import (
    Iterable,
    Mapping,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    Tuple,
    cast,
)

HOURS = 24
STEP_SECONDS = 300
DAY = HOURS * 3600 // STEP_SECONDS
WEEK = 7 * DAY
#: How many steps the rule looks back.
WINDOW = 2 * WEEK
#: A VM needs this many days of samples. That is a week, with room for gaps.
ENOUGH_DAYS = 6

#: The share of all weight that may lie above what is reserved.
_RISK = 0.003
_HALF_LIFE = 3 * DAY
_RECENT_STEPS, _RECENT_WEIGHT = DAY // 4, 4
#: For the coming 24 hours, one week ago and two weeks ago.
_SAME_DAY_WEIGHTS = (8, 4)
# Sums of decimals such as 0.1 may come out a little above a whole number.
_ROUNDING = 1e-6


class VM(NamedTuple):
    #: The most CPUs that it can use.
    cpus: int
    #: The CPUs that it used in each step, up to now. None is a gap.
    use: Sequence[Optional[float]]


class Forecast(NamedTuple):
    lendable_cpus: int
    #: The VMs that count as fully busy, for they have too little history.
    new_vms: Tuple[str, ...]


def _weight(age: int) -> float:
    weeks, steps = divmod(age, WEEK)
    return (
        0.5 ** (age / _HALF_LIFE)
        + (_RECENT_WEIGHT if age < _RECENT_STEPS else 0)
        + (_SAME_DAY_WEIGHTS[weeks] if steps >= WEEK - DAY else 0)
    )


_WEIGHTS = [_weight(age) for age in range(WINDOW)]


def forecast(cpus: int, vms: Mapping[str, VM]) -> Forecast:
    """Promise some of a host's dedicated CPUs, given the VMs now on them."""
    steps = min(max((len(vm.use) for vm in vms.values()), default=0), WINDOW)
    new, known = [], []
    unmeasured = set(range(steps))
    for name, vm in vms.items():
        use = vm.use[-steps:]
        if len(use) < steps:
            use = [*[None] * (steps - len(use)), *use]
        gaps = _gaps(use)
        if steps - len(gaps) < ENOUGH_DAYS * DAY:
            new.append(name)
        else:
            known.append(_bounded(use, gaps, vm.cpus))
            unmeasured &= gaps
    # A step in which no VM was measured says nothing, so it is left out.
    need = _high_level(
        (sum(uses), _WEIGHTS[steps - 1 - step])
        for step, uses in enumerate(zip(*known))
        if step not in unmeasured
    )
    need += sum(vms[name].cpus for name in new)
    return Forecast(max(cpus - math.ceil(need - _ROUNDING), 0), tuple(new))


def describe(cpus: int, lendable_cpus: int, vms: int, new_vms: int) -> str:
    """Put a forecast in one line."""
    text = f'{lendable_cpus} of {cpus} CPUs should be idle for {HOURS} hours'
    if new_vms:
        text += (
            f'; counted as fully busy, with under {ENOUGH_DAYS} days of '
            f'history: {new_vms} of {vms} VMs'
        )
    return text


def _high_level(weighted: Iterable[Tuple[float, float]]) -> float:
    """Return the level above which lies no more than the accepted risk."""
    ordered = sorted(weighted, key=operator.itemgetter(0), reverse=True)
    spare = _RISK * sum(weight for _, weight in ordered)
    for level, weight in ordered:
        spare -= weight
        if spare < 0:
            return level
    return 0


def _gaps(use: Sequence[Optional[float]]) -> Set[int]:
    if None not in use:
        return set()
    return {step for step, each in enumerate(use) if each is None}


def _bounded(
    use: Sequence[Optional[float]], gaps: Set[int], cpus: int
) -> Sequence[float]:
    """Keep a VM's use within its CPUs, and fill its gaps with its peak."""
    whole = cast(Sequence[float], use)
    # Most VMs need neither, and this test takes a third of the time.
    if not gaps and max(whole) <= cpus:
        return whole
    peak = min(max(filter(None, use), default=0), cpus)
    return [peak if each is None or each > peak else each for each in use]
