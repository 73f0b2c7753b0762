"""Turns the rows of a history file into the steps that the rule takes."""

import collections
import math
import statistics
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from nova_priority.forecast import rule
from nova_priority.forecast import table
from nova_priority.forecast import times

_LONGEST_INTERVAL = 3600
# Rows come a little early or late.
_JITTER = 1.1


class History(NamedTuple):
    #: Their last step is the file's last row.
    vms: Dict[str, rule.VM]
    #: What makes the forecast less sure than it looks.
    warnings: List[str]


def from_table(found: table.Table, cpus: int) -> History:
    """:raises InvalidHistory, BadLine: naming the cause and the fix."""
    rows = _in_order(found.rows)
    if not (rows or found.sizes):
        raise table.InvalidHistory('it has no rows below its header.')
    _check_last(rows)
    intervals = _intervals(rows)
    steps = _steps(rows, intervals, len(found.names))
    _check_unit(found, cpus)
    vms = {
        name: rule.VM(found.sizes.get(name, cpus), use)
        for name, use in zip(found.names, zip(*steps))
    }
    for name, vm in vms.items():
        days = (len(vm.use) - vm.use.count(None)) / rule.DAY
        if days < rule.ENOUGH_DAYS and name not in found.sizes:
            raise table.InvalidHistory(
                f'the history of {name!r} is too short: it has '
                f'{math.floor(days * 10) / 10:g} days of samples in the two '
                f'weeks up to line {rows[-1].line if rows else 1}, and needs '
                f'{rule.ENOUGH_DAYS}. Give more, or give its size in a row '
                "that begins with 'vcpus', and it counts as fully busy."
            )
    return History(vms, list(_warnings(found, vms, intervals, cpus)))


def _in_order(rows: Sequence[table.Row]) -> List[table.Row]:
    """Sort the rows, and merge those that have the same time."""
    merged: Dict[float, table.Row] = {}
    for row in rows:
        first = merged.setdefault(row.time, row)
        if first is row:
            continue
        pairs = list(zip(first.use, row.use))
        for old, new in pairs:
            if old != new and not math.isnan(old + new):
                raise times.BadLine(
                    row.line,
                    f'{new:g}',
                    f'differs from line {first.line}, which has the same '
                    'time. Remove one of the two rows or, if the clocks '
                    'changed, export the times in UTC.',
                )
        use = [new if math.isnan(old) else old for old, new in pairs]
        merged[row.time] = first._replace(use=use)
    return [merged[time] for time in sorted(merged)]


def _check_last(rows: Sequence[table.Row]) -> None:
    """Refuse a mistyped last time, which would make all others too old."""
    if len(rows) < 2:
        return
    days = (rows[-1].time - rows[-2].time) / rule.STEP_SECONDS / rule.DAY
    if days > rule.ENOUGH_DAYS:
        raise table.InvalidHistory(
            f'line {rows[-1].line} is {days:.0f} days later than any other. '
            'Correct its time, or remove it.'
        )


def _intervals(rows: Sequence[table.Row]) -> List[float]:
    """Return the seconds that each row stands for.

    Old rows may be further apart than new ones. A distance counts only if a
    row has it on both sides, since it is otherwise a gap.
    """
    distances = [b.time - a.time for a, b in zip(rows, rows[1:])]
    usual = statistics.median_low(distances or [rule.STEP_SECONDS])
    if usual > _LONGEST_INTERVAL * _JITTER:
        raise table.InvalidHistory(
            f'its rows are {usual / 3600:.3g} hours apart, as at line '
            f'{rows[distances.index(usual) + 1].line}, which hides the '
            'peaks. Give a row for every five minutes, or at least each hour.'
        )
    nearest = map(min, [math.inf, *distances], [*distances, math.inf])
    return [
        each if each <= _LONGEST_INTERVAL * _JITTER else usual
        for each in nearest
    ]


def _steps(
    rows: Sequence[table.Row], intervals: Sequence[float], vms: int
) -> List[Sequence[Optional[float]]]:
    """Average rows that are shorter than a step, and repeat longer ones."""
    by_age = collections.defaultdict(list)
    for row, interval in zip(rows, intervals):
        slack = min(interval, rule.STEP_SECONDS) / 2
        span = math.ceil(interval / rule.STEP_SECONDS - (_JITTER - 1)) or 1
        age = int((rows[-1].time - row.time + slack) // rule.STEP_SECONDS)
        for each in range(age, min(age + span, rule.WINDOW)):
            by_age[each].append(row.use)
    return [
        _means(by_age[age]) if age in by_age else [None] * vms
        for age in reversed(range(rule.WINDOW))
    ]


def _means(rows: Sequence[Sequence[float]]) -> List[Optional[float]]:
    if len(rows) == 1:
        return [None if math.isnan(each) else each for each in rows[0]]
    columns = (
        [each for each in column if not math.isnan(each)]
        for column in zip(*rows)
    )
    return [sum(each) / len(each) if each else None for each in columns]


def _check_unit(found: table.Table, cpus: int) -> None:
    """Refuse a use that can only be a percentage, or CPU time so far."""
    for column, name in enumerate(found.names):
        size = found.sizes.get(name, cpus)
        # QEMU's own threads may add a good deal to a small VM's use.
        most = 2 * size + 2
        row = next((r for r in found.rows if r.use[column] > most), None)
        if row:
            raise times.BadLine(
                row.line,
                f'{row.use[column]:g}',
                f'is far more than the {size} CPUs that {name!r} can use. '
                'Give CPUs: not percent, millicores or a running total.',
            )


def _warnings(
    found: table.Table,
    vms: Dict[str, rule.VM],
    intervals: Sequence[float],
    cpus: int,
) -> Iterator[str]:
    long = [each for each in intervals if each > rule.STEP_SECONDS * _JITTER]
    if sum(long) >= rule.DAY * rule.STEP_SECONDS:
        yield (
            f'{len(long)} rows are about {statistics.median(long) / 60:.3g} '
            'minutes apart. That hides shorter peaks, so the forecast may '
            'promise too much.'
        )
    for name, size in found.sizes.items():
        peak = max(filter(None, vms[name].use), default=0)
        if peak > size + 1:
            yield (
                f'{name!r} uses up to {peak:g} CPUs, but counts for no more '
                f'than its {size} vCPUs. Check its size.'
            )
    if sum(found.sizes.values()) > cpus:
        yield (
            f'The VMs have {sum(found.sizes.values())} vCPUs, which cannot '
            f'all be pinned to {cpus} CPUs. Check --cpus.'
        )
    silent = [
        repr(name)
        for name, vm in vms.items()
        if vm.use[-rule.DAY :].count(None) == rule.DAY
    ]
    if silent:
        yield (
            f'The last day has no sample of {", ".join(silent)}. Every '
            'column counts, so remove those of deleted VMs.'
        )
