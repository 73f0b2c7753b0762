"""Counts what is lent and to whom, for the metrics and for ``report``."""

import math
import time
from typing import Dict, Iterator, NamedTuple, Optional

from oslo_config import cfg

from nova_priority import gain
from nova_priority import inventory
from nova_priority import pressure
from nova_priority.agent import resource
from nova_priority.agent.accounts import interval as intervals
from nova_priority.agent.accounts import journal
from nova_priority.agent.accounts import totals
from nova_priority.agent.readings import snapshot
from nova_priority.conf import inventory as inventory_conf
from nova_priority.host import accounts
from nova_priority.host import cpuacct
from nova_priority.host import promise
from nova_priority.host import series

_COUNTERS = {
    gain.ACCOUNTED: 'The time that the accounts of lending cover.',
    gain.LENT: 'CPU time that low VMs used on dedicated CPUs.',
    gain.PINNED: 'CPU time that pinned VMs used on dedicated CPUs.',
}
_GAUGES = {
    gain.IS_ESTIMATE: '1 if the time lent is estimated, and 0 if it is exact.',
    gain.DEDICATED: 'The dedicated CPUs.',
    gain.LENDABLE: 'Dedicated CPUs that should be idle for the next 24 hours.',
    gain.RATIO: 'The low vCPUs that may be sold for each lendable CPU.',
    gain.SELLABLE: 'The low vCPUs that the forecast allows the host to sell.',
}


class Options(NamedTuple):
    #: Its name in Nova.
    host: str
    ratio: float


class Accountant(resource.Resource[Options, Optional[str], None]):
    """It changes nothing on the host, so it is always on."""

    name = 'accounts'
    period = 30.0
    needs_loop = True

    def __init__(self, context: resource.Context) -> None:
        super().__init__(context)
        self.journal = journal.Journal(accounts.store(context.root))
        self._started = time.time()
        self._last: Optional[intervals.Observation] = None
        self._is_estimate = True
        self._counters = dict.fromkeys(_COUNTERS, 0.0)
        self._borrowers: Dict[str, totals.Borrower] = {}
        self._step = 0
        self._unsaved: Dict[str, float] = {}

    @staticmethod
    def read_options(conf: cfg.ConfigOpts) -> Options:
        return Options(conf.host, inventory_conf.read(conf).ratio)

    def observe(self, host: snapshot.Snapshot) -> Optional[str]:
        """Bring the accounts up to date, and return why they are not saved."""
        self._catch_up(host, self.period / 2)
        return self.journal.error

    def decide(self, seen: Optional[str]) -> resource.Plan[None]:
        how = 'estimates' if self._is_estimate else 'counts'
        summary = f'{how} the time lent'
        if seen is None:
            return resource.Plan(summary)
        missing = resource.MissingFeature(
            'accounts file',
            f"Cannot save the accounts for 'nova-priority report'. {seen}",
            f'Let the agent write to /{series.STATE_DIR}. It keeps trying.',
        )
        return resource.Plan(
            f'{summary}, but cannot save it', missing=[missing]
        )

    def release(self, host: snapshot.Snapshot) -> None:
        try:
            if self.plan:
                self._catch_up(host, 0)
        finally:
            self._save()

    def metrics(self, host: snapshot.Snapshot) -> Iterator[resource.Metric]:
        # Counters that rose only once a period would make a rate jump about.
        # The scrape has just read the meter, outside the cycle's lock.
        self._catch_up(host, math.inf)
        for name, meaning in _COUNTERS.items():
            yield resource.Metric(
                name, resource.COUNTER, meaning, [({}, self._counters[name])]
            )
        state = self._state(host)
        state[gain.IS_ESTIMATE] = self._is_estimate
        if gain.LENDABLE in state:
            state[gain.SELLABLE] = inventory.vcpus_for(
                state[gain.LENDABLE], self.options.ratio
            )
        for name, value in state.items():
            yield resource.Metric(
                name, resource.GAUGE, _GAUGES[name], [({}, value)]
            )
        yield resource.Metric(
            gain.STARTED,
            resource.GAUGE,
            'The Unix time at which these counters began.',
            [({pressure.HOST_LABEL: self.options.host}, self._started)],
        )
        yield from self._project_metrics()

    def _project_metrics(self) -> Iterator[resource.Metric]:
        known = self._borrowers.items()
        label = gain.PROJECT_LABEL
        yield resource.Metric(
            gain.PROJECT_LENT,
            resource.COUNTER,
            'CPU time that low VMs used on dedicated CPUs, by project.',
            [({label: key}, each.seconds) for key, each in known],
        )
        # On the counter, a change of name would begin a new series.
        yield resource.Metric(
            gain.PROJECT_INFO,
            resource.GAUGE,
            '1, with the name of each project that has low VMs.',
            [
                ({label: key, gain.PROJECT_NAME_LABEL: each.name}, 1)
                for key, each in known
            ],
        )

    def _state(self, host: snapshot.Snapshot) -> Dict[str, float]:
        state = {
            gain.DEDICATED: len(host.host_cpus.dedicated),
            gain.RATIO: self.options.ratio,
        }
        forecast = promise.read(self.context.root)
        if forecast:
            state[gain.LENDABLE] = forecast.lendable_cpus
        elif not host.host_cpus.dedicated:
            state[gain.LENDABLE] = 0
        return state

    def _catch_up(self, host: snapshot.Snapshot, max_age: float) -> None:
        reading = self.context.meter.read(host.domains, max_age)
        last = self._last
        if last and reading.now <= last.reading.now:
            return
        counts = cpuacct.read_low(
            host.partitions, host.low, host.host_cpus.dedicated
        )
        self._last = intervals.Observation(reading, counts)
        self._is_estimate = counts is None
        borrowed = {}
        if last:
            interval = intervals.between(last, self._last, host)
            self._record(interval, host)
            borrowed = interval.projects
        present = {
            gain.Project(vm.project_id, vm.project_name)
            for vm in host.low
            if vm.project_id
        }
        self._borrowers = totals.borrowers(
            self._borrowers, sorted(present), borrowed, reading.now
        )

    def _record(
        self, interval: intervals.Interval, host: snapshot.Snapshot
    ) -> None:
        values = {**totals.as_series(interval), **self._state(host)}
        self._is_estimate = interval.is_estimate
        for name in self._counters:
            self._counters[name] += values[name]
        step = series.step_of(time.time())
        if step != self._step:
            self._save()
        self._step, self._unsaved = step, totals.merge(self._unsaved, values)

    def _save(self) -> None:
        values, self._unsaved = self._unsaved, {}
        if values and not self.writer.dry_run:
            self.journal.add(self._step, values)
