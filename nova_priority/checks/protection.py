"""The static protection: the partitions and their weights."""

from typing import Optional

from nova_priority import installation
from nova_priority import priority
from nova_priority import weights
from nova_priority.agent.readings import snapshot
from nova_priority.checks import base
from nova_priority.checks import hook as hook_check
from nova_priority.host import cgroups
from nova_priority.host import daemons
from nova_priority.host import enforcers
from nova_priority.host import lease
from nova_priority.host import protection

_PROBE = (
    "Run 'nova-priority check --probe', which makes the partitions as a VM's "
    'start would, and measures them.'
)
_REPAIR = 'Start nova-priority-agent, which restores this setting.'
# How much of a busy vCPU's time low VMs may take before we warn.
_TOLERABLE_PERCENT = 0.3

# Release 1.0.0 had this check here.
hook = hook_check.hook


def _lends(host: snapshot.Snapshot) -> bool:
    """Tell whether low VMs may use dedicated CPUs, or some still do."""
    dedicated, lent = host.host_cpus.dedicated, host.host_cpus.lent
    return bool(lent) or any(
        (vm.vcpu_cpus or host.online) & dedicated for vm in host.low
    )


def low_partition(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    partitions = host.partitions
    try:
        path = partitions.path(priority.LOW, 'cpu')
    except cgroups.MissingController as error:
        yield base.failure('Priority cannot be enforced.', str(error))
        return
    mechanism = protection.mechanism(partitions)
    relief = lease.read(site.root)
    where = f'{path} (cgroup {host.mounts.mode})'
    if relief:
        yield base.warning(
            f'The agent has suspended its protection: {relief.reason}',
            'Check again when that has ended.',
        )
    elif mechanism in (protection.IDLE, protection.QOS_LEVEL):
        yield base.success(f'{where} yields, by the mechanism {mechanism}.')
    elif mechanism == protection.WEIGHT:
        yield base.warning(
            f'{where} yields, but only by the mechanism {mechanism}: a high '
            'vCPU that wakes may wait for the end of a low time slice.',
            _REPAIR
            if protection.has_idle(partitions) and not host.skylark
            else 'Use Linux 5.15 or later, which has cpu.idle.',
        )
    elif path.exists():
        yield base.failure(
            f'{where} is unprotected: low VMs compete as equals.',
            _REPAIR
            if enforcers.find(site.root)
            else f'{hook_check.install_advice(site)} {_REPAIR}',
            fatal=site.mixing or _lends(host),
        )
    else:
        yield _not_in_use(site, host)


def _not_in_use(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResult:
    found = enforcers.find(site.root)
    if found:
        return base.unknown(
            f'Not in use yet. To be protected by: {", ".join(found)}.', _PROBE
        )
    # A hook of the operator's may reach ours in a way that we cannot see.
    hooks = (site.root / 'etc' / installation.ONLY_HOOK).parent
    unknown = any(path.is_file() for path in hooks.glob('qemu*')) or any(
        hooks.glob('qemu.d/*')
    )
    return base.failure(
        'Not in use yet, and nothing is in place to protect it.',
        hook_check.install_advice(site),
        fatal=site.mixing and not unknown,
    )


def raised_weights(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    partitions = host.partitions
    if host.skylark:
        yield _set_by_skylark(host)
        return
    static = weights.raised()
    high = _weight(host, priority.HIGH)
    if not partitions.in_use() and (not high or high.weight < static.weight):
        yield base.unknown(
            'They are to be raised when a priority VM starts.', _PROBE
        )
        return
    relieved = lease.read(site.root) is not None
    leased = lease.read(site.root, lease.RAISED_PATH) is not None
    for vm_class in (priority.HIGH,) if relieved else (priority.HIGH, None):
        setting = protection.read(partitions, vm_class)
        if not setting:
            yield base.unknown(
                f'{partitions.name(vm_class)} has no CPU cgroup yet.', _PROBE
            )
            continue
        has = f'{partitions.name(vm_class)} has {setting}'
        if setting.weight < static.weight:
            yield base.warning(
                f'{has} in place of {static}, so low VMs take some of its '
                'time on a busy host.',
                _REPAIR,
            )
        elif setting == static:
            yield base.success(f'{has}.')
        elif leased:
            yield base.success(f'{has}, which the agent has raised for now.')
        else:
            yield base.warning(
                f'{has} in place of {static}, and no agent is adjusting it. '
                "Kernel threads that share a busy vCPU's CPU can starve, "
                "which delays that VM's own network and disk.",
                "Run 'nova-priority install' to update the units, and "
                'restart nova-priority-agent. Without the agent, run '
                "'nova-priority-agent --release'.",
            )
    if not daemons.agent_is_running(site.root):
        yield _without_agent(site, host)


def _weight(
    host: snapshot.Snapshot, vm_class: str
) -> Optional[weights.Setting]:
    if host.mounts.missing(['cpu']):
        return None
    return protection.read(host.partitions, vm_class)


def _set_by_skylark(host: snapshot.Snapshot) -> base.CheckResult:
    high = _weight(host, priority.HIGH)
    if high:
        name = host.partitions.name(priority.HIGH)
        return base.success(f'Skylark sets them: {name} has {high}.')
    return base.unknown(
        'Skylark is to set them, but there is no high partition yet.',
        'Check again once a high VM has started.',
    )


def _without_agent(site: base.Site, host: snapshot.Snapshot) -> base.Verdict:
    """Say what the static weight loses against one that the agent raises."""
    if not protection.splits_weights(site.root):
        return base.success(
            'This kernel does not divide a weight among the busy CPUs, so '
            'the weights lose nothing without the agent.'
        )
    count = len(host.online)
    low = weights.lowered(protection.has_idle(host.partitions))
    percent = 100 * weights.low_share(low, weights.PER_CPU / count)
    loss = (
        f'Without the agent, this kernel divides the {weights.raised()} among '
        f'the busy CPUs. With all {count} busy, low VMs can take about '
        f'{percent:.1f} % of the time of a high or ordinary vCPU.'
    )
    if percent <= _TOLERABLE_PERCENT:
        return base.success(loss)
    return base.warning(
        loss,
        'Start nova-priority-agent, which raises the weight as more CPUs '
        'become busy.',
    )
