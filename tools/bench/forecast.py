"""How much the forecast promises on real traces, and how often it is wrong."""

import collections
from concurrent import futures
import functools
import math
import pathlib
import random
import statistics
import sys
from typing import Callable, Iterator, Mapping, NamedTuple, Optional, Sequence

from nova_priority.forecast import rule
from tools.bench import forecast_cost
from tools.bench import report
from tools.bench import suite
from tools.bench import traces

SEEDS = 5
OURS, HINDSIGHT = 'nova-priority', 'Hindsight'
ALL, BUSY, CHURN = 'all VMs', 'busy fleet', 'VMs come and go'
#: The least promise in percent of hindsight's, and the most short steps.
TARGETS = {ALL: (90, 0.5), BUSY: (80, 1)}

_EVERY = 5 * 3600 // rule.STEP_SECONDS
_KOORDINATOR_SHARE = 0.6
_CHURN_SHARE = 0.2


class Stay(NamedTuple):
    """A VM, and the steps in which it is on its host."""

    vm: traces.VM
    steps: range


class Score(NamedTuple):
    #: The mean promise, in percent of the host's CPUs.
    promised: float
    #: The percentage of steps with fewer idle CPUs than promised.
    short: float


Scores = dict[str, Score]


def _total(stays: Sequence[Stay], steps: int) -> list[float]:
    columns = [
        [0.0] * stay.start
        + vm.use[stay.start : stay.stop]
        + [0.0] * (steps - stay.stop)
        for vm, stay in stays
    ]
    # The traces count in thousandths, and rounding keeps the sums exact.
    return [round(sum(uses), 3) for uses in zip(*columns)]


def _promises(
    stays: Sequence[Stay], used: Sequence[float], now: int
) -> dict[str, float]:
    """Return what each rule would promise before step ``now``."""
    present = {
        vm.name: rule.VM(vm.cpus, vm.use[stay.start : now])
        for vm, stay in stays
        if now in stay
    }
    return {
        OURS: rule.forecast(traces.CPUS, present).lendable_cpus,
        "Koordinator's rule": _KOORDINATOR_SHARE * traces.CPUS - used[now - 1],
        "The last week's peak": traces.CPUS - max(used[now - rule.WEEK : now]),
        HINDSIGHT: traces.CPUS - max(used[now : now + rule.DAY]),
    }


def _changes(stays: Sequence[Stay]) -> set[int]:
    return {end for _, stay in stays for end in (stay.start, stay.stop)}


def score(hosts: Sequence[Sequence[Stay]]) -> Scores:
    """Promise every five hours after the first week, and hold each for a day.

    The agent replaces its promise when a VM comes or goes. So then the old
    ones end, and every rule promises again.
    """
    promised: dict[str, float] = collections.defaultdict(float)
    short: dict[str, int] = collections.defaultdict(int)
    judged = 0
    for stays in hosts:
        steps = len(stays[0].vm.use)
        used, changes = _total(stays, steps), _changes(stays)
        times = range(rule.WEEK, steps - rule.DAY + 1)
        for now in {*times[::_EVERY], *filter(times.__contains__, changes)}:
            end = min([now + rule.DAY, *(c for c in changes if c > now)])
            idle = [traces.CPUS - each for each in used[now:end]]
            judged += len(idle)
            for name, cpus in _promises(stays, used[:end], now).items():
                whole = max(math.floor(cpus), 0)
                promised[name] += whole * len(idle)
                short[name] += sum(each < whole for each in idle)
    return {
        name: Score(
            100 * promised[name] / judged / traces.CPUS,
            100 * short[name] / judged,
        )
        for name in promised
    }


def _staying(vms: list[traces.VM], seed: int) -> list[list[Stay]]:
    return [
        [Stay(vm, range(len(vm.use))) for vm in host]
        for host in traces.hosts(vms, seed)
    ]


def with_churn(vms: list[traces.VM], seed: int) -> list[list[Stay]]:
    """Replace some VMs, each by another of its size at a random time."""
    dice = random.Random(seed)
    hosts = _staying(vms, seed)
    for stays in hosts:
        for place, (vm, steps) in enumerate(list(stays)):
            here = {stay.vm.name for stay in stays}
            others = [
                each
                for each in vms
                if each.cpus == vm.cpus and each.name not in here
            ]
            if others and dice.random() < _CHURN_SHARE:
                at = dice.choice(steps[rule.WEEK :])
                stays[place] = Stay(vm, steps[:at])
                stays.append(Stay(dice.choice(others), steps[at:]))
    return hosts


_FLEETS: dict[str, Callable[[list[traces.VM], int], list[list[Stay]]]] = {
    ALL: _staying,
    BUSY: lambda vms, seed: _staying(traces.busy(vms), seed),
    CHURN: with_churn,
}
_load = functools.lru_cache(maxsize=1)(traces.load)


def _score_fleet(path: pathlib.Path, fleet: str, seed: int) -> Scores:
    return score(_FLEETS[fleet](_load(path), seed))


def _mean(values: Sequence[float]) -> report.Spread:
    """Give the mean in the median's place, so that every seed counts."""
    return report.Spread(statistics.fmean(values), min(values), max(values))


def _of_hindsight(name: str, seeds: Sequence[Scores]) -> report.Spread:
    return _mean(
        [100 * s[name].promised / s[HINDSIGHT].promised for s in seeds]
    )


def _short(name: str, seeds: Sequence[Scores]) -> report.Spread:
    return _mean([each[name].short for each in seeds])


def _table(fleet: str, months: Mapping[str, list[Scores]]) -> report.Table:
    return report.Table(
        f'The forecast: {fleet}',
        ('Month', 'Rule', 'Promised, %', 'Of hindsight, %', 'Short, %'),
        [
            (
                month,
                name,
                f'{statistics.fmean(s[name].promised for s in seeds):.1f}',
                f'{_of_hindsight(name, seeds):.1f}',
                f'{_short(name, seeds):.2f}',
            )
            for month, seeds in months.items()
            for name in seeds[0]
        ],
    )


def _targets(
    fleet: str, months: Mapping[str, list[Scores]]
) -> Iterator[report.Target]:
    least, most = TARGETS[fleet]
    for month, seeds in months.items():
        case = f'{month}, {fleet}'
        share = _of_hindsight(OURS, seeds)
        yield report.Target(f'{case}: of hindsight', share, least, '%', True)
        yield report.Target(f'{case}: short', _short(OURS, seeds), most, '%')


def _on_traces(
    folder: Optional[pathlib.Path], seeds: range
) -> Iterator[report.Table]:
    if folder is None:
        print(
            "Skipping the forecast's scores: give the folder of the "
            'Bitbrains traces with --traces DIR.',
            file=sys.stderr,
        )
        return
    for name in traces.MONTHS.values():
        if not (folder / name).is_file():
            raise SystemExit(f'--traces: {folder} has no file {name}')
    with futures.ProcessPoolExecutor(2) as pool:
        jobs = {
            (fleet, month, seed): pool.submit(
                _score_fleet, folder / name, fleet, seed
            )
            for month, name in traces.MONTHS.items()
            for fleet in _FLEETS
            for seed in seeds
        }
    targets: list[report.Target] = []
    for fleet in _FLEETS:
        months = {
            month: [jobs[fleet, month, seed].result() for seed in seeds]
            for month in traces.MONTHS
        }
        yield _table(fleet, months)
        if fleet in TARGETS:
            targets += _targets(fleet, months)
    yield report.verdicts('The forecast against its targets', targets)


def run(options: suite.Options) -> Iterator[report.Table]:
    rounds = options.rounds or SEEDS
    seeds = range(options.seed, options.seed + rounds)
    yield from _on_traces(options.traces, seeds)
    yield forecast_cost.measure(rounds, options.seed)
