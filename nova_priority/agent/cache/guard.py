"""Caps the low VMs that flood the caches, on a host without resctrl."""

import logging
import time
from typing import (
    Dict,
    FrozenSet,
    Iterator,
    NamedTuple,
    Optional,
    Sequence,
)

from oslo_config import cfg

from nova_priority.agent import resource
from nova_priority.agent.cache import inquiry as inquiries
from nova_priority.agent.cache import traffic
from nova_priority.agent.cache import trial
from nova_priority.agent.cpu import quota
from nova_priority.agent.readings import activity
from nova_priority.agent.readings import devices
from nova_priority.agent.readings import snapshot
from nova_priority.conf import agent as agent_conf
from nova_priority.host import domains
from nova_priority.host import lease
from nova_priority.host import perf
from nova_priority.host import procfs
from nova_priority.host import writer as host_writer

LOG = logging.getLogger(__name__)

# How offenders are found. These are labels of a metric.
COUNTERS = 'counters'
CANARY = 'canary'
NONE = 'none'
MEANS = (COUNTERS, CANARY, NONE)

#: No VM gets less for each vCPU, however many share the cap. A vCPU runs for
#: up to 4 ms at a time, and must then wait 2 s. Much longer, and its guest
#: would report a lock-up.
LEAST_CPUS = 0.002
# The least that the kernel's usual period allows.
_HOLDING_CPUS = 0.01

_UNPROVEN = 'no offender can be told apart'
_TRIAL = 'a trial of the cache guard'
_FEATURE = 'cache guard'
_BESIDE_SKYLARK = resource.MissingFeature(
    _FEATURE,
    'The cache guard is off beside Skylark, which sets CPU quotas itself.',
    'Stop Skylark, or turn [priority] cache_guard off.',
)
_NO_KERNEL_SUPPORT = resource.MissingFeature(
    _FEATURE,
    "The cache guard is off: the kernel cannot cap or count a VM's CPU time.",
    'Use a kernel with CONFIG_CFS_BANDWIDTH and CONFIG_SCHED_INFO, and mount '
    'the cpu and cpuacct controllers.',
)
_NO_SIGNAL = resource.MissingFeature(
    'cache offenders',
    'The cache guard caps all low VMs while high VMs are active: it has no '
    "hardware counters, and no CPU for its canary in a high VM's cache.",
    'Mount resctrl, or let the agent run on a CPU outside [compute] '
    'cpu_dedicated_set in each last-level cache.',
)


class Options(NamedTuple):
    #: The CPUs that the offenders share.
    cpus: float
    #: The bytes a second from which the counters make a VM an offender.
    traffic: float
    #: Whether to cap all low VMs, and look for no offender.
    caps_all: bool


class Observation(NamedTuple):
    host: snapshot.Snapshot
    #: None if the guard has nothing to do, or nothing to do it with.
    situation: Optional[quota.Situation] = None
    missing: Optional[resource.MissingFeature] = None
    means: str = NONE
    #: Whether any high VM is at work.
    is_active: bool = False
    offenders: FrozenSet[int] = frozenset()
    #: Whether to cap the others too, as no offender can be told apart.
    caps_all: bool = False
    #: The low VMs that no cap may hold up, as they have a job.
    spared: FrozenSet[int] = frozenset()


class Decision(NamedTuple):
    seen: Observation
    #: The CPUs that each capped VM may use, by process id.
    caps: Dict[int, float] = {}


Plan = resource.Plan[Decision]


def share(cpus: float, vms: Sequence[domains.Domain]) -> Dict[int, float]:
    """Divide the cap, since the kernel caps VMs together only by class."""
    return {
        vm.pid: max(cpus / len(vms), LEAST_CPUS * (len(vm.vcpus) or 1))
        for vm in vms
    }


class CacheGuard(resource.Resource[Options, Observation, Decision]):
    name = 'cache_guard'
    period = activity.PERIOD
    needs_loop = True

    def __init__(self, context: resource.Context) -> None:
        super().__init__(context)
        self._is_marked = False
        self._counters = traffic.Detector()
        self._trials = trial.Detector(context.root)
        self._has_counters: Optional[bool] = None

    @staticmethod
    def read_options(conf: cfg.ConfigOpts) -> Optional[Options]:
        options = Options(
            agent_conf.get(conf, 'cache_guard_cpus'),
            agent_conf.get(conf, 'cache_guard_traffic') * 1e6,
            agent_conf.get(conf, 'cache_guard_caps_all'),
        )
        return options if agent_conf.get(conf, 'cache_guard') else None

    def observe(self, host: snapshot.Snapshot) -> Observation:
        context = self.context
        if context.cache_is_partitioned or not host.low:
            self._counters.close()
            self._trials.forget()
            return Observation(host)
        if host.skylark:
            return Observation(host, missing=_BESIDE_SKYLARK)
        situation = context.quota.observe(host)
        if situation is None or not procfs.has_schedstat():
            return Observation(host, missing=_NO_KERNEL_SUPPORT)
        is_active = context.activity.is_active(host)
        moving = (
            vm.pid for vm in host.low if is_active and _comes_or_goes(vm)
        )
        seen = Observation(
            host,
            situation,
            is_active=is_active,
            spared=context.exempt.union(
                situation.relieved, situation.starting, moving
            ),
        )
        if self.options.caps_all:
            self._counters.close()
            self._trials.forget()
            return seen._replace(caps_all=True)
        if self._can_count():
            found = self._counters.offenders(host, self.options.traffic)
            return seen._replace(means=COUNTERS, offenders=found)
        inquiry = self._trials.findings(host)
        if inquiry is None:
            return seen._replace(missing=_NO_SIGNAL, caps_all=True)
        return seen._replace(
            means=CANARY,
            offenders=frozenset(inquiry.offenders),
            caps_all=inquiry.caps_all,
        )

    def decide(self, seen: Observation) -> Plan:
        missing = [seen.missing] if seen.missing else []
        if seen.situation is None:
            why = 'resctrl does it' if seen.host.low else 'no low VM runs'
            summary = 'off' if missing else f'not needed: {why}'
            return resource.Plan(summary, (), (), missing, Decision(seen))
        targets = [
            vm
            for vm in seen.host.low
            if seen.caps_all or vm.pid in seen.offenders
        ]
        capped = [
            vm
            for vm in targets
            if seen.is_active and vm.pid not in seen.spared
        ]
        caps = share(self.options.cpus, capped)
        limits = []
        if caps:
            total = sum(caps.values())
            why = _UNPROVEN if seen.caps_all else 'they flood the caches'
            target = f'CPU of {_names(capped)}'
            limits.append(resource.Cap(target, f'{total:.3g} CPUs', why))
        summary = _summary(seen, targets, capped)
        return resource.Plan(
            summary, (), limits, missing, Decision(seen, caps)
        )

    def apply(self, plan: Plan, host: snapshot.Snapshot) -> bool:
        seen, caps = plan.detail
        if seen.situation is None:
            return self._lift()
        self.context.capped_offenders = seen.offenders.intersection(caps)
        self.context.capped_unproven = frozenset(caps) - seen.offenders
        if plan.summary != (self.plan and self.plan.summary) and caps:
            LOG.info('Cache guard: %s', plan.summary)
        if caps:
            self._mark()
        is_clear = self.in_force and not (caps or self.context.quota.vm_caps)
        held = is_clear or self._cap(caps, seen)
        self.period = activity.PERIOD
        # Relief and some starts divide the partition's cap, which takes time.
        is_calm = not (seen.situation.relieved or seen.situation.room)
        may_try = held and is_calm and not self.writer.dry_run
        if may_try and seen.means == CANARY and seen.is_active:
            held = self._try_next_suspect(plan.detail)
            if self._trials.inquiry.suspects:
                self.period = activity.PERIOD / 2
        if held and not caps:
            self._unmark()
        if not held:
            self.writer.last_failure = self.context.quota.writer.last_failure
        return held

    def release(self, host: snapshot.Snapshot) -> None:
        self._counters.close()
        self._trials.forget()
        # An earlier agent may have left its mark.
        self._is_marked = not self.writer.dry_run
        self._has_counters = None
        self.context.activity.close()
        if not self._lift():
            raise host_writer.HostError("Cannot lift the low VMs' CPU caps")

    def metrics(self, host: snapshot.Snapshot) -> Iterator[resource.Metric]:
        assert self.plan
        seen, caps = self.plan.detail
        if seen.situation is None:
            return
        yield resource.Metric(
            'cache_guard_means',
            resource.GAUGE,
            '1 for the way in which the cache guard finds offenders.',
            [({'means': each}, each == seen.means) for each in MEANS],
        )
        yield resource.Metric(
            'cache_offender',
            resource.GAUGE,
            '1 for each low VM that is confirmed to flood the caches.',
            [
                ({'uuid': vm.uuid, 'domain': vm.name}, 1)
                for vm in host.low
                if vm.pid in seen.offenders
            ],
        )
        yield resource.Metric(
            'cache_guard_capped_vms',
            resource.GAUGE,
            'Low VMs that the cache guard caps.',
            [({}, len(caps) if self.in_force else 0)],
        )
        yield from self._trials.metrics() if seen.means == CANARY else ()

    def _can_count(self) -> bool:
        if self._has_counters is None:
            obstacle = perf.obstacle()
            self._has_counters = not obstacle
            if obstacle:
                LOG.info('The cache guard uses its canary. %s', obstacle)
        return self._has_counters

    def _try_next_suspect(self, decision: Decision) -> bool:
        """Run any trial that is due, and tell whether the host obeyed."""
        seen, caps = decision
        owner = self.context.quota
        suspect = self._trials.suspect(seen.host, seen.spared)
        if suspect is None:
            return True
        is_everyone = suspect == inquiries.EVERYONE
        is_capped = seen.caps_all if is_everyone else suspect in caps
        # A hold of all would blame the others for the work of a spared VM.
        if is_everyone and not is_capped and seen.spared:
            return True
        # So it would for an offender under a mild cap.
        quiet = {
            pid: min(cap, _HOLDING_CPUS) if pid in seen.offenders else cap
            for pid, cap in caps.items()
        }

        def put(wanted: Dict[int, float], of_all: bool = False) -> bool:
            # On cgroup v1, a start that has begun since would fail under a cap
            # that left it no room.
            situation = owner.observe(seen.host) or seen.situation
            assert situation
            if of_all:
                return owner.request(
                    self.name, 0, _TRIAL, situation, seen.host
                )
            owner.requests.pop(self.name, None)
            return self._cap(wanted, seen._replace(situation=situation))

        def hold(is_held: bool) -> bool:
            if is_held == is_capped:
                return put(caps)
            if is_held:
                return put({**quiet, suspect: _HOLDING_CPUS}, is_everyone)
            freed = caps.keys() - seen.offenders if is_everyone else {suspect}
            return put({pid: quiet[pid] for pid in caps.keys() - freed})

        self._mark()
        if quiet != caps and not put(quiet):
            return False
        return self._trials.run(seen.host, hold, is_capped)

    def _cap(self, caps: Dict[int, float], seen: Observation) -> bool:
        assert seen.situation
        return self.context.quota.cap_vms(
            caps, 'the cache guard', seen.situation, seen.host
        )

    def _lift(self) -> bool:
        context = self.context
        context.capped_offenders = context.capped_unproven = frozenset()
        context.quota.vm_caps = {}
        is_lifted = context.quota.withdraw(self.name)
        if is_lifted:
            self._unmark()
        return is_lifted

    def _mark(self) -> None:
        if not self.writer.dry_run:
            lease.mark_capped(self.context.root)
            self._is_marked = True

    def _unmark(self) -> None:
        if self._is_marked:
            lease.revoke(self.context.root, lease.CAPPED_PATH)
            self._is_marked = False


def _comes_or_goes(vm: domains.Domain) -> bool:
    """Such a job could fail under our cap, so no budget of relief applies."""
    kind, until = vm.announced
    is_stopping = kind == domains.STOP and until > time.time()
    return is_stopping or vm.job in (domains.START, domains.MIGRATION)


def _names(vms: Sequence[domains.Domain]) -> str:
    return devices.some_of([vm.name for vm in vms])


def _summary(
    seen: Observation,
    targets: Sequence[domains.Domain],
    capped: Sequence[domains.Domain],
) -> str:
    if not targets:
        return 'no low VM is known to flood the caches'
    if not seen.is_active:
        return 'nothing is capped while the high VMs rest'
    parts = []
    if seen.caps_all:
        parts.append(f'all low VMs are capped, since {_UNPROVEN}')
    elif capped:
        parts.append(f'capped for flooding the caches: {_names(capped)}')
    spared = [vm for vm in targets if vm.pid in seen.spared]
    if spared:
        parts.append(f'spared until a job ends: {_names(spared)}')
    return '; '.join(parts)
