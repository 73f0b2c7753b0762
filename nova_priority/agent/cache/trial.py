"""Times the canary while a suspect runs, and while it is held back."""

import logging
import os
import pathlib
import random
import time
from typing import Callable, FrozenSet, Iterator, List, Optional, Tuple

from nova_priority.agent import resource
from nova_priority.agent.cache import inquiry as inquiries
from nova_priority.agent.readings import snapshot
from nova_priority.host import canary
from nova_priority.host import procfs
from nova_priority.host import topology

LOG = logging.getLogger(__name__)

# The kernel applies a new quota within two ticks.
_SETTLE_SECONDS = 0.01
# This leaves a margin to the 50 ms that a hold may last.
_HOLD_SECONDS = 0.035
# Quotas let VMs run in a rhythm of 0.1 s, and so in step with the agent's
# cycles. One VM would be blamed for another's work, trial after trial.
_MOST_DELAY_SECONDS = 0.1

#: Holds the suspect back or lets it run, and tells whether that worked.
Switch = Callable[[bool], bool]


class Detector:
    def __init__(self, root: pathlib.Path) -> None:
        self.inquiry = inquiries.Inquiry()
        self._sysfs = root / 'sys/devices/system'
        self._generation: Optional[Tuple[int, int]] = None
        self._cpus: List[int] = []
        self._watches = self._trials = 0
        self._longest_hold = 0.0

    def findings(self, host: snapshot.Snapshot) -> Optional[inquiries.Inquiry]:
        """Return None if the canary cannot feel what the high VMs do."""
        if self._generation != host.generation:
            self._generation = host.generation
            self._cpus = self._choose_cpus(host)
            running = frozenset(vm.pid for vm in host.low)
            self.inquiry = inquiries.forget_others(self.inquiry, running)
        return self.inquiry if self._cpus else None

    def forget(self) -> None:
        self.inquiry, self._generation = inquiries.Inquiry(), None

    def suspect(
        self, host: snapshot.Snapshot, spared: FrozenSet[int]
    ) -> Optional[int]:
        """Return whose trial is due, if anyone's."""
        self.inquiry = inquiries.open_case(self.inquiry, host.now, spared)
        return self.inquiry.suspect

    def run(
        self, host: snapshot.Snapshot, hold: Switch, is_capped: bool
    ) -> bool:
        """Try that suspect, and tell whether the host obeyed each switch."""
        cpu = self._cpus[self._watches % len(self._cpus)]
        time.sleep(random.uniform(0, _MOST_DELAY_SECONDS))
        # Nothing may put off the end of a hold.
        with canary.staying_on(cpu, real_time=not is_capped):
            data = canary.data_for(cpu, self._sysfs)
            before = canary.slowdown(data, _HOLD_SECONDS - _SETTLE_SECONDS)
            began = time.monotonic()
            try:
                is_switched = hold(not is_capped)
                time.sleep(_SETTLE_SECONDS)
                left = began + _HOLD_SECONDS - time.monotonic()
                after = canary.slowdown(data, left)
            finally:
                is_restored = hold(is_capped)
            seconds = time.monotonic() - began
        if not (is_switched and is_restored):
            return False
        if not is_capped:
            self._longest_hold = max(self._longest_hold, seconds)
        self._weigh(after / before if is_capped else before / after, host)
        return True

    def metrics(self) -> Iterator[resource.Metric]:
        yield resource.Metric(
            'cache_guard_trials_total',
            resource.COUNTER,
            'Trials with the canary.',
            [({}, self._trials)],
        )
        yield resource.Metric(
            'cache_guard_longest_hold_seconds',
            resource.GAUGE,
            'The longest that a trial has held a suspect back.',
            [({}, self._longest_hold)],
        )

    def _weigh(self, slowdown: float, host: snapshot.Snapshot) -> None:
        LOG.debug('Trial of %s: %.2f', self.inquiry.suspect or 'all', slowdown)
        self._trials += 1
        busy = (
            vm.pid
            for vm in host.low
            if any(procfs.is_runnable(vm.pid, t) for t in vm.vcpus.values())
        )
        self.inquiry = inquiries.weigh(self.inquiry, slowdown, busy, host.now)
        # The canary stays where it has seen trouble.
        if not (self.inquiry.suspects or self.inquiry.caps_all):
            self._watches += 1

    def _choose_cpus(self, host: snapshot.Snapshot) -> List[int]:
        """Return a CPU of each cache on which we delay no high VM.

        Return none at all if that leaves out the cache of a high vCPU.
        """
        high = frozenset().union(*(vm.vcpu_cpus for vm in host.high))
        free = host.online.intersection(os.sched_getaffinity(0))
        free = free.difference(host.host_cpus.dedicated, high)
        caches = topology.last_level_caches(self._sysfs)
        if any(cache & high and not cache & free for cache in caches):
            return []
        return sorted(max(free & cache) for cache in caches if free & cache)
