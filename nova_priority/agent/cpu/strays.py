"""Keeps the kernel threads that work for a VM in that VM's cgroup.

This is part of the static protection, so a release leaves them there. They
end with the VM.
"""

from typing import Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from nova_priority import priority
from nova_priority.agent import resource
from nova_priority.agent.readings import snapshot
from nova_priority.host import domains
from nova_priority.host import procfs
from nova_priority.host import strays
from nova_priority.host import writer as host_writer

HIDDEN = resource.MissingFeature(
    'kernel threads',
    "The kernel's threads are not visible from this PID namespace, so those "
    'that work for low VMs may run outside the low partition.',
    "Run nova-priority in the host's PID namespace.",
)

# So often we look where each thread is, and try again what was refused.
_VERIFY_SECONDS = 60
# A move can wait some milliseconds for the kernel, and holds up the loop.
_MOVES_IN_A_CYCLE = 10


class Seen(NamedTuple):
    outside: List[strays.Stray]
    #: VMs whose process has ended since the last cycle.
    ended: List[domains.Domain]
    hidden: bool


class Moves(NamedTuple):
    bring_in: List[strays.Stray]
    send_back: List[domains.Domain]


def doubt(stray: strays.Stray) -> resource.MissingFeature:
    return resource.MissingFeature(
        'timer thread',
        f'Several kernel threads are named {stray.thread.name}, so the timer '
        f'of {stray.vm.name} cannot be told from that of a VM in a container.',
        f'Hard-reboot or move {stray.vm.name}.',
    )


class Strays(resource.Resource[Tuple[()], Seen, Moves]):
    name = 'strays'

    def __init__(self, context: resource.Context) -> None:
        super().__init__(context)
        self._moved = dict.fromkeys(priority.ALL, 0)
        self._vms: Dict[int, domains.Domain] = {}
        self._outside: List[strays.Stray] = []
        self._refused: Set[procfs.Process] = set()
        self._hidden = False
        self._generation: Optional[int] = None
        self._verify_at = 0.0

    def observe(self, host: snapshot.Snapshot) -> Seen:
        is_due = self.plan is None or host.now >= self._verify_at
        if is_due:
            self._verify_at, self._refused = host.now + _VERIFY_SECONDS, set()
        elif host.domains_generation == self._generation:
            return Seen(self._outside, [], self._hidden)
        root = self.context.root
        before = self._vms
        self._vms = {vm.pid: vm for vm in host.high + host.low}
        unsettled = {stray.vm.pid for stray in self._outside}
        self._outside = [
            stray
            for pid, vm in self._vms.items()
            if is_due or pid in unsettled or vm != before.get(pid)
            for stray in strays.find(vm, host.mounts, root)
        ]
        self._hidden = strays.are_hidden(host.domains, root)
        self._generation = host.domains_generation
        ended = [
            vm
            for pid, vm in before.items()
            # A VM also leaves the list if its state file cannot be read.
            if pid not in self._vms and not (root / f'proc/{pid}').exists()
        ]
        return Seen(self._outside, ended, self._hidden)

    def decide(self, seen: Seen) -> resource.Plan[Moves]:
        untried = [
            stray
            for stray in seen.outside
            if stray.is_certain and stray.thread not in self._refused
        ]
        doubts = {doubt(each) for each in seen.outside if not each.is_certain}
        return resource.Plan(
            f'kernel threads: {sum(self._moved.values())} brought to their '
            f'VMs, {len(seen.outside)} outside',
            missing=[HIDDEN] if seen.hidden else sorted(doubts),
            detail=Moves(untried[:_MOVES_IN_A_CYCLE], seen.ended),
        )

    def apply(
        self, plan: resource.Plan[Moves], host: snapshot.Snapshot
    ) -> bool:
        root = self.context.root
        for vm in plan.detail.send_back:
            strays.send_back(vm, host.mounts, root, self.writer)
        for stray in plan.detail.bring_in:
            outcome = strays.bring_in(stray, host.mounts, root, self.writer)
            if outcome is host_writer.Outcome.FAILED:
                self._refused.add(stray.thread)
                continue
            self._outside.remove(stray)
            if outcome is host_writer.Outcome.CHANGED and stray.vm.priority:
                self._moved[stray.vm.priority] += not self.writer.dry_run
        return self._refused.isdisjoint(each.thread for each in self._outside)

    def metrics(self, host: snapshot.Snapshot) -> Iterator[resource.Metric]:
        outside = [stray.vm.priority for stray in self._outside]
        if not self._hidden:
            yield resource.Metric(
                'stray_threads',
                resource.GAUGE,
                "Kernel threads that should be in their VM's cgroup, and are "
                'not.',
                [({'priority': p}, outside.count(p)) for p in priority.ALL],
            )
        yield resource.Metric(
            'stray_threads_moved_total',
            resource.COUNTER,
            "Kernel threads that the agent brought into their VM's cgroup.",
            [({'priority': p}, count) for p, count in self._moved.items()],
        )
