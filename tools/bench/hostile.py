"""What low VMs that stream through memory cost a high VM that never waits.

The guests, libvirt and the agent are real. The guard takes seconds to reach a
verdict, so a round visits each scene once. Within a visit, short samples of
its cases take turns with samples in which the low VMs rest. Where there are
offenders the guard stays on in those, or it would forget its verdicts. So only
the spinning VMs' ratios include what the trials themselves cost the high VM.
"""

import collections
import itertools
import json
import math
import random
import statistics
from typing import Iterator, NamedTuple, Optional, Sequence

from nova_priority import conf
from nova_priority.conf import agent as agent_conf
from tools.bench import hostile_rig
from tools.bench import report
from tools.bench import suite
from tools.bench import tenant
from tools.cloud import sandbox

ROUNDS = 3
#: The samples of each case in one visit.
TURNS = 10
SECONDS = 1.0
#: The sizes of the cap to compare.
CAPS = (0.01, 0.02, 0.05, 0.2)
DEFAULT_CAP = agent_conf.get(conf.create(), 'cache_guard_cpus')

_REST_SECONDS = 30
_WATCH_SECONDS = 15

_RESTING = (tenant.REST,) * 4
_SPINNING = (tenant.SPIN,) * 4
_STREAMING = (tenant.STREAM,) * 4
_MIXED = (tenant.STREAM, tenant.STREAM, tenant.SPIN, tenant.CYCLE)


class Case(NamedTuple):
    name: str
    orders: Sequence[bytes]
    #: None turns the guard off.
    cap: Optional[float] = None
    caps_all: bool = False

    @property
    def searches(self) -> bool:
        return bool(self.cap) and not self.caps_all

    @property
    def offenders(self) -> set[int]:
        orders = enumerate(self.orders)
        return {n for n, order in orders if order == tenant.STREAM}


CONTROL = Case('Alone again', _RESTING)
SPINNING = Case('4 spinning', _SPINNING)
MIXED = Case('2 of 4 streaming', _MIXED)
STREAMING = Case('4 streaming', _STREAMING)
GUARDED_SPINNING = Case('4 spinning, guard', _SPINNING, DEFAULT_CAP)
GUARDED_MIXED = Case('2 of 4 streaming, guard', _MIXED, DEFAULT_CAP)
GUARDED_STREAMING = Case('4 streaming, guard', _STREAMING, DEFAULT_CAP)
BY_CAP = {
    cap: Case(f'4 streaming, all capped at {cap:g}', _STREAMING, cap, True)
    for cap in CAPS
}
SCENES = (
    (CONTROL, SPINNING, MIXED, STREAMING),
    (GUARDED_SPINNING,),
    (GUARDED_MIXED,),
    (GUARDED_STREAMING,),
    tuple(BY_CAP.values()),
)


class Pair(NamedTuple):
    sample: hostile_rig.Sample
    #: With the same arrivals, a moment before or after.
    alone: hostile_rig.Sample


class Verdict(NamedTuple):
    """How the guard did in one visit."""

    seconds: float
    #: How many innocent VMs it had confirmed or capped at any look.
    blamed: int


class _Run:
    def __init__(self, host: hostile_rig.Host, options: suite.Options) -> None:
        self._host = host
        self._seconds = options.seconds or SECONDS
        self._random = random.Random(options.seed)
        #: By case and size of the data.
        self.pairs: dict[tuple[Case, str], list[Pair]] = (
            collections.defaultdict(list)
        )
        self.verdicts: dict[str, list[Verdict]] = collections.defaultdict(list)
        #: What streaming VMs get at rest, in percent of that without a guard.
        self.at_rest: list[float] = []
        self.longest_hold = 0.0
        self._has_given_up = False

    def visit(self, scene: Sequence[Case], number: int) -> None:
        host, first = self._host, scene[0]
        host.set_guard(None)
        host.order(first.orders)
        host.set_guard(first.cap, first.caps_all)
        self._has_given_up = False
        seconds = self._await_verdict(first) if first.searches else 0
        blamed = set()
        remembers = first.searches and first.offenders
        alone = Case('Alone', _RESTING, first.cap if remembers else None)
        for _ in range(TURNS):
            seed, samples = self._random.getrandbits(32), {}
            for case in self._random.sample([alone, *scene], len(scene) + 1):
                samples[case] = self._samples(case, seed)
                named = host.offenders()
                blamed |= named - first.offenders
                # To cap them all would blame the innocent too.
                if host.capped() == len(host.low) > len(named):
                    blamed |= set(range(len(host.low))) - first.offenders
            for case, size in itertools.product(scene, tenant.REQUESTS):
                pair = Pair(samples[case][size], samples[alone][size])
                self.pairs[case, size].append(pair)
        if first.searches:
            name = first.name.partition(',')[0]
            self.verdicts[name].append(Verdict(seconds, len(blamed)))
        if first in BY_CAP.values():
            self._rest()

    def visit_ordinary(self) -> None:
        """Let an ordinary VM stream beside spinning low ones."""
        host, blamed = self._host, set()
        host.set_guard(None)
        host.order(_SPINNING)
        host.ordinary.tell(tenant.STREAM)
        host.set_guard(DEFAULT_CAP)
        for _ in range(_WATCH_SECONDS):
            host.sample(tenant.REQUESTS['4 MiB'], 1, 0)
            # To cap them all would blame them too.
            blamed.add(host.capped())
        host.ordinary.tell(tenant.REST)
        name = '4 spinning, an ordinary VM streaming'
        self.verdicts[name].append(Verdict(0, max(blamed)))
        metric = 'cache_guard_longest_hold_seconds'
        self.longest_hold = host.agent.metric(metric) or 0

    def _await_verdict(self, case: Case) -> float:
        """Once a wait is in vain, take the rest of the visit as it comes."""
        if self._has_given_up:
            return math.inf
        seconds = self._host.await_verdict(case.offenders)
        self._has_given_up = seconds == math.inf
        return seconds

    def _samples(self, case: Case, seed: int) -> dict[str, hostile_rig.Sample]:
        host = self._host
        host.set_guard(case.cap, case.caps_all)
        host.order(case.orders)
        # A retrial while it rested may have cleared an offender.
        if case.searches and case.offenders - host.offenders():
            self._await_verdict(case)
        elif case.caps_all:
            host.await_all_capped()
        return {
            size: host.sample(request, self._seconds, seed)
            for size, request in tenant.REQUESTS.items()
        }

    def _rest(self) -> None:
        host = self._host
        self._samples(BY_CAP[DEFAULT_CAP], 0)
        guarded = host.low_cpus_at_rest(_REST_SECONDS)
        host.set_guard(None)
        free = host.low_cpus_at_rest(_REST_SECONDS / 6)
        self.at_rest.append(100 * guarded / free)


def run(options: suite.Options) -> Iterator[report.Table]:
    suite.require('as', 'objcopy')
    rounds = options.rounds or ROUNDS
    with sandbox.Sandbox() as box:
        taken = _Run(hostile_rig.Host(box), options)
        with box.favoured():
            suite.interleave(SCENES, taken.visit, rounds, options.seed)
            for _ in range(rounds):
                taken.visit_ordinary()
    raw = {f'{c.name}, {size}': v for (c, size), v in taken.pairs.items()}
    (options.output / 'hostile.json').write_text(json.dumps(raw))
    for size in tenant.REQUESTS:
        yield _table(taken, size)
    yield report.Table(
        "The guard's verdicts",
        ('Low VMs', 'Right after, s', 'Innocent VMs blamed'),
        [
            (
                name,
                f'{report.spread(v.seconds for v in each):.1f}'.replace(
                    'inf', 'never'
                ),
                str(sum(v.blamed for v in each)),
            )
            for name, each in sorted(taken.verdicts.items())
        ],
    )
    yield report.verdicts('Cache guard targets', _targets(taken))


def _ratio(pairs: Sequence[Pair], field: str) -> report.Spread:
    return report.interval(
        getattr(sample, field) / getattr(alone, field)
        for sample, alone in pairs
    )


def _low_cpus(pairs: Sequence[Pair]) -> float:
    # A median would hide the trials, which fall in few samples.
    return statistics.mean(sum(pair.sample.low) for pair in pairs)


def _table(taken: _Run, size: str) -> report.Table:
    rows = []
    for case in itertools.chain(*SCENES):
        pairs = taken.pairs[case, size]
        wait = statistics.median(100 * pair.sample.wait for pair in pairs)
        rows.append(
            (
                case.name,
                f'{wait:.2f}',
                f'{_ratio(pairs, "cpu_per_request"):.2f}',
                f'{_ratio(pairs, "p99"):.2f}',
                f'{_low_cpus(pairs):.2f}',
            )
        )
    return report.Table(
        f'A high VM with {size} of data',
        ('Low VMs', 'Wait, %', 'CPU time / alone', 'p99 / alone', 'Low, CPUs'),
        rows,
    )


def _targets(taken: _Run) -> Iterator[report.Target]:
    for case in GUARDED_STREAMING, GUARDED_MIXED, BY_CAP[DEFAULT_CAP]:
        for size in tenant.REQUESTS:
            p99 = _ratio(taken.pairs[case, size], 'p99')
            name = f'{case.name}, {size}: p99'
            yield report.Target(name, p99, 1.15, 'times alone')
    spinning = report.spread(
        100
        * _low_cpus(taken.pairs[GUARDED_SPINNING, size])
        / _low_cpus(taken.pairs[SPINNING, size])
        for size in tenant.REQUESTS
    )
    unit = '% of no guard'
    yield report.Target('Spinning VMs get', spinning, 95, unit, True)
    rest = report.spread(taken.at_rest)
    yield report.Target('Streaming VMs get at rest', rest, 90, unit, True)
    hold = report.spread([1000 * taken.longest_hold])
    yield report.Target('Longest hold', hold, 50, 'ms')
