"""What ``nova.conf`` says, and whether it suits the hardware."""

import importlib.util

from oslo_config import cfg

from nova_priority import conf as our_conf
from nova_priority import cpus
from nova_priority import installation
from nova_priority import mixing
from nova_priority.agent.readings import snapshot
from nova_priority.checks import agreement
from nova_priority.checks import base
from nova_priority.conf import billing as billing_conf
from nova_priority.conf import compute as compute_conf
from nova_priority.conf import inventory as inventory_conf
from nova_priority.host import enforcers
from nova_priority.host import topology


def validate(conf: cfg.ConfigOpts) -> None:
    """Raise InvalidConfig if an option that we read has a bad value."""
    try:
        # oslo.config converts a value only when it is read.
        for value in conf.values():
            if isinstance(value, cfg.ConfigOpts.GroupAttr):
                dict(value)
    except cfg.Error as error:
        raise our_conf.InvalidConfig(str(error)) from error
    except RecursionError:
        raise our_conf.InvalidConfig(
            'An option refers to itself through a $.'
        ) from None
    billing_conf.read_key(conf)
    inventory_conf.read(conf)
    # Only a host with the extra 'agent' can import the agent's resources.
    if importlib.util.find_spec('prometheus_client'):
        from nova_priority.agent import registry

        for resource in registry.RESOURCES:
            resource.read_options(conf)


def files(site: base.CheckContext) -> base.CheckResults:
    read = [*site.conf.config_file, *site.conf.config_dirs]
    misspelt = our_conf.misspelt(site.conf)
    if misspelt:
        yield from (base.warning(*each) for each in misspelt)
    elif read:
        yield base.success(f'Read {", ".join(read)}.')
    else:
        yield base.warning(
            'Found no nova.conf, so every option has its default.',
            'Name it with --config-file.',
        )


def of_hook_and_agent(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    """Speak up if they read other settings than those that were checked."""
    if not enforcers.hook_scripts(site.root):
        return
    unclear = installation.unclear_defaults(site.root)
    if unclear:
        yield base.unknown(unclear, installation.DEFAULTS_FIX)
        return
    paths = installation.installed_config(site.root)
    fix = (
        "Name nova-compute's files: 'nova-priority --config-file FILE "
        "install'."
    )
    try:
        theirs = our_conf.load_exactly(
            our_conf.args_for(paths), root=str(site.root)
        )
        validate(theirs)
        differences = agreement.differences(theirs, site.conf)
    except (our_conf.InvalidConfig, cpus.InvalidCPUSet) as error:
        yield base.failure(f'The hook and the agent fail. {error}', fix)
        return
    if differences:
        read = ', '.join(our_conf.files_read(theirs)) or 'no file'
        yield base.failure(
            f'The hook and the agent read {read}, where '
            f'{"; ".join(differences)}.',
            fix,
            # Without CPU sets the hook leaves an arriving VM's CPUs alone.
            fatal=bool(theirs.compute.cpu_shared_set),
        )


def scheduler(site: base.CheckContext) -> base.CheckResults:
    filters = site.conf.filter_scheduler.enabled_filters or []
    problems = []
    if 'NUMATopologyFilter' not in filters:
        problems.append(
            base.warning(
                'The scheduler does not check that a high VM fits the free '
                'dedicated CPUs of a NUMA node.',
                'Add NUMATopologyFilter to [filter_scheduler] '
                'enabled_filters.',
            )
        )
    if not site.conf.workarounds.disable_fallback_pcpu_query:
        problems.append(
            base.warning(
                'The scheduler may put a high VM on a host that has no '
                'dedicated CPUs.',
                'Set [workarounds] disable_fallback_pcpu_query = True.',
            )
        )
    yield from problems or [base.success('High VMs get dedicated CPUs.')]


def cpu_sets(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    shared, dedicated, lent, _ = host.host_cpus
    problems = list(_refused_by_nova(site, host)) or list(
        _obstacles(site, host, 'cpu sets')
    )
    if site.conf.libvirt.virt_type not in ('kvm', 'qemu'):
        problems.append(
            base.failure(
                f'[libvirt] virt_type is {site.conf.libvirt.virt_type}, for '
                'which Nova ignores priority.',
                'Use kvm or qemu.',
            )
        )
    if not dedicated and not problems:
        problems.append(
            base.warning(
                'The host has no dedicated CPUs for high VMs.',
                'Set [compute] cpu_dedicated_set and cpu_shared_set; '
                "'nova-priority plan' prints the lines.",
            )
        )
    split = [
        cpu
        for core in topology.cores(site.sysfs)
        if core & dedicated and core & (shared - dedicated)
        for cpu in core
    ]
    if split:
        problems.append(
            base.warning(
                f'The cores of CPUs {cpus.to_spec(split)} have threads in '
                'both sets, so floating VMs slow pinned ones down.',
                "Keep SMT siblings in one set, as 'nova-priority plan' does.",
            )
        )
    yield from problems or [
        base.success(
            f'Dedicated {cpus.to_spec(dedicated)}, shared '
            f'{cpus.to_spec(shared) or "none"}, lent to low VMs '
            f'{cpus.to_spec(lent) or "none"}.'
        )
    ]


def _refused_by_nova(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    shared, dedicated = host.host_cpus.shared, host.host_cpus.dedicated
    if site.conf.vcpu_pin_set and site.conf.compute.cpu_dedicated_set:
        yield base.failure(
            'Nova refuses [DEFAULT] vcpu_pin_set together with [compute] '
            'cpu_dedicated_set.',
            'Replace vcpu_pin_set with [compute] cpu_shared_set.',
        )
    if (
        site.conf.reserved_host_cpus
        and (shared or dedicated)
        and not site.conf.vcpu_pin_set
    ):
        yield base.failure(
            'Nova refuses [DEFAULT] reserved_host_cpus together with '
            '[compute] cpu_shared_set or cpu_dedicated_set.',
            "Remove reserved_host_cpus, and leave the host's own CPUs out of "
            'both sets.',
        )
    if shared & dedicated:
        yield base.failure(
            f'CPUs {cpus.to_spec(shared & dedicated)} are both shared and '
            'dedicated, which Nova refuses.',
            'Put each CPU in one set only. To lend dedicated CPUs, set '
            '[compute] cpu_priority_mix_enable.',
        )
    # Power management takes unused dedicated CPUs offline on purpose.
    managed = compute_conf.power_strategy(site.conf) == 'cpu_state'
    absent = (shared if managed else shared | dedicated) - host.online
    if absent:
        yield base.failure(
            f'CPUs {cpus.to_spec(absent)} are not online, which Nova refuses.',
            f'Use only CPUs from {cpus.to_spec(host.online)}.',
        )


def isolcpus(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    yield from list(_obstacles(site, host, 'isolcpus')) or [
        base.success('No dedicated CPU is kept from low VMs by isolcpus.')
    ]


def power_management(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    yield from list(_obstacles(site, host, 'power management')) or [
        base.success('Nova powers down no CPU that is lent to low VMs.')
    ]


def _obstacles(
    site: base.CheckContext, host: snapshot.Snapshot, topic: str
) -> base.CheckResults:
    if not site.mixing:
        return
    for obstacle in mixing.obstacles(
        host.host_cpus,
        topology.isolated_cpus(site.sysfs),
        compute_conf.power_strategy(site.conf),
    ):
        if obstacle.topic == topic:
            yield base.failure(obstacle.cause, obstacle.fix, obstacle.fatal)


def memory_overcommit(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    # Nova treats 0.0 as unset, and uses the initial ratio only for a new host.
    ratio = site.conf.ram_allocation_ratio
    fix = 'Set [DEFAULT] ram_allocation_ratio = 1.0.'
    if not ratio:
        yield base.warning(
            'nova.conf does not set ram_allocation_ratio. A host that was '
            'first started before Nova 27 then has a ratio of 1.5.',
            fix,
        )
    elif ratio > 1:
        yield base.warning(
            f'Memory is sold {ratio:g} times over, so other VMs can push a '
            "high VM's memory to swap.",
            fix,
        )
    else:
        yield base.success(
            f'Memory is not oversold: the allocation ratio is {ratio:g}.'
        )
