"""``check --probe``: measure whether a low task yields to a high one."""

import os
from typing import Iterator, List

from nova_priority import cpus
from nova_priority import priority
from nova_priority import yielding
from nova_priority.agent.readings import snapshot
from nova_priority.checks import base
from nova_priority.checks import guests
from nova_priority.checks import hook
from nova_priority.host import cgroups
from nova_priority.host import enforcers
from nova_priority.host import lease
from nova_priority.host import probe as host_probe
from nova_priority.host import procfs
from nova_priority.host import protection
from nova_priority.host import topology
from nova_priority.host import writer

_AGAIN = 'Run the probe again.'
_LATER = 'Run the probe again when that has ended.'


class _CannotTell(Exception):
    """Its arguments are the reason and the fix."""


def probe(site: base.CheckContext) -> base.CheckResults:
    notes: List[str] = []
    try:
        found = _probe(site, notes)
    except _CannotTell as error:
        found = _not_measured(*error.args)
    except (host_probe.Interrupted, writer.HostError) as error:
        found = _not_measured(str(error), _AGAIN)
    except cgroups.MissingController as error:
        found = _not_measured('the host has no CPU controller', str(error))
    yield found._replace(details=' '.join([found.details, *notes]))


def _not_measured(reason: str, fix: str) -> base.CheckResult:
    return base.unknown(f'Not measured: {reason.rstrip(".")}.', fix)


def _probe(site: base.CheckContext, notes: List[str]) -> base.CheckResult:
    if os.geteuid():
        raise _CannotTell('the probe needs root', 'Run the command as root.')
    if not procfs.has_schedstat():
        raise _CannotTell(
            'this kernel does not count how long a task waits',
            'Use a kernel that was built with CONFIG_SCHED_INFO.',
        )
    watcher = snapshot.Watcher(site.conf, site.root)
    host = watcher.take()
    partitions = host.partitions
    cores = topology.cores(site.sysfs)
    cpu = _choose(site, host, cores)
    _require_normal_service(site, host)
    with host_probe.lock(site.root) as locked:
        if not host_probe.partitions_exist(partitions):
            notes.append(_make_partitions(site, host))
        throttled = host_probe.throttled_periods(partitions)

        def guard() -> None:
            now = watcher.take()
            if cpu not in free_cpus(now, cores):
                raise _CannotTell(
                    f'the probe gave way to a VM on CPU {cpu}', _AGAIN
                )
            _require_normal_service(site, now)
            # The burner would also use up the low VMs' quota.
            if host_probe.throttled_periods(partitions) > throttled:
                raise _CannotTell(
                    'the low partition ran into its cap, such as '
                    '[priority] cpu_waterline sets',
                    'Run the probe when the host is less busy, or without '
                    'the cap.',
                )

        found = host_probe.measure(partitions, cpu, locked, guard)
    return judge(
        yielding.summarise(found),
        cpu,
        protection.mechanism(partitions),
        site.mixing,
    )


def free_cpus(
    host: snapshot.Snapshot, cores: List[cpus.CPUSet]
) -> cpus.CPUSet:
    """Return the online dedicated CPUs on whose cores no VM can suffer."""
    held = frozenset().union(*_held(host))
    unused = frozenset().union(*(core for core in cores if not core & held))
    return host.host_cpus.dedicated & host.online & unused


def _held(host: snapshot.Snapshot) -> Iterator[cpus.CPUSet]:
    for vm in host.domains:
        for pinned in vm.pins.values():
            allowed = pinned or host.online
            # A low thread that may also use shared CPUs has none of its own.
            floats = len(allowed) > 1 and allowed - host.host_cpus.dedicated
            if not (vm.priority == priority.LOW and floats):
                yield allowed


def _choose(
    site: base.CheckContext, host: snapshot.Snapshot, cores: List[cpus.CPUSet]
) -> int:
    dedicated = host.host_cpus.dedicated
    if not dedicated:
        raise _CannotTell(
            'this host has no dedicated CPUs',
            'Set [compute] cpu_dedicated_set.',
        )
    usable = dedicated & host.online - topology.isolated_cpus(site.sysfs)
    if not usable:
        raise _CannotTell(
            f'each dedicated CPU ({cpus.to_spec(dedicated)}) is offline or '
            'isolated',
            'Low VMs can borrow none of them either. See the rows '
            "'isolcpus' and 'power management'.",
        )
    free = usable & free_cpus(host, cores)
    if not free:
        raise _CannotTell(
            f'VMs use each dedicated CPU ({cpus.to_spec(usable)}) or its SMT '
            'sibling',
            'Run the probe when a whole dedicated core is free, or on an '
            'empty host with the same kernel.',
        )
    # Nova hands out the first CPUs first, and CPU 0 does the most chores.
    return max(free)


def _require_normal_service(
    site: base.CheckContext, host: snapshot.Snapshot
) -> None:
    relief = lease.read(site.root)
    if relief:
        raise _CannotTell(
            f'the agent has suspended its protection: {relief.reason}', _LATER
        )
    for name in guests.unlisted(host):
        raise _CannotTell(
            f"libvirt's state files do not say which CPUs {name} uses",
            guests.UNLISTED_FIX,
        )


def _make_partitions(site: base.CheckContext, host: snapshot.Snapshot) -> str:
    """Do what the start of the first priority VM would, and say so."""
    partitions = host.partitions
    if partitions.slices and enforcers.has_slice_units(site.root):
        host_probe.start_slices(partitions)
        maker = 'their slice units'
    elif _hook_works(site, host):
        protection.apply(partitions, writer.Writer(strict=True), starting=True)
        maker = 'the hook'
    else:
        raise _CannotTell(
            'the partitions do not exist, and there are no slice units to '
            'make them, nor a hook that was seen to work',
            "See the rows 'hook' and 'low partition'.",
        )
    return (
        f'The probe made the partitions, as {maker} would for the first '
        'priority VM. They stay.'
    )


def _hook_works(site: base.CheckContext, host: snapshot.Snapshot) -> bool:
    # Of a hook that is installed, the check warns only after it has worked.
    return bool(enforcers.hook_scripts(site.root)) and all(
        each.result in (base.SUCCESS, base.WARNING)
        for each in hook.hook(site, host)
    )


def judge(
    figures: yielding.Figures, cpu: int, mechanism: str, mixing: bool
) -> base.CheckResult:
    """:param mechanism: one of ``protection.MECHANISMS``."""
    seen = _describe(figures, cpu)
    if figures.taken > yielding.MOST_TAKEN:
        return base.failure(
            f'The low partition is not held back. {seen}',
            "See the rows 'low partition' and 'weights'.",
            fatal=mixing,
        )
    if figures.wake_ups < yielding.FEWEST_WAKE_UPS:
        return base.unknown(
            f'Other work kept the burner off the CPU. {seen}',
            'Run the probe when the host is less busy.',
        )
    if figures.late_beside <= yielding.MOST_LATE:
        if figures.late_alone <= yielding.MOST_LATE_ALONE:
            return base.success(seen)
        return base.unknown(
            f'The high task is mostly late without the burner too. {seen}',
            'Run the probe when the host is less busy.',
        )
    # The row 'low partition' only warns of this, on a kernel that has no more.
    by_weight = mechanism == protection.WEIGHT
    return base.failure(
        f'The low partition does not yield at once. {seen}',
        "See the row 'low partition'."
        if mechanism in (protection.WEIGHT, protection.NONE)
        else 'Update the kernel. The idle class yields late in Linux 6.6 to '
        '6.14 and in 7.3.0, unless the fix was added, as in 6.12.23.',
        fatal=mixing and not by_weight,
    )


def _describe(figures: yielding.Figures, cpu: int) -> str:
    return (
        f'On CPU {cpu}, a waking high task waited a median of '
        f'{figures.wait_alone * 1e3:.2f} ms alone and '
        f'{figures.wait_beside * 1e3:.2f} ms beside a low burner. The burner '
        f'ran {figures.burned * 1e3:.0f} ms at {figures.wake_ups} wake-ups, '
        f'and held the task up for over {yielding.LATE_SECONDS * 1e3:g} ms at '
        f'{figures.late_beside * 100:.0f} % of them. It got '
        f'{figures.taken * 100:.1f} % while the high task was busy.'
    )
