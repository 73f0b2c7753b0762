"""The options that divide a compute host's CPUs."""

from typing import Optional

from oslo_config import cfg

from nova_priority import conf as our_conf
from nova_priority import cpus

MIX_OPT = cfg.BoolOpt(
    'cpu_priority_mix_enable',
    default=False,
    help="""
Let low-priority VMs use the idle time of this host's dedicated CPUs.

A low VM floats over ``cpu_shared_set``. With this option it floats over
``cpu_dedicated_set`` too, less any CPUs under ``isolcpus``. Inventory and
scheduling change only with ``[priority] low_inventory``. Install the slice
units or the libvirt hook first: without them a low VM takes CPU time from high
VMs.

A change reaches a running VM at its next hard reboot or move.
""",
)

OPTS = {'compute': [MIX_OPT]}

NOVA_OPTS = {
    'DEFAULT': [cfg.StrOpt('vcpu_pin_set')],
    'compute': [cfg.StrOpt('cpu_shared_set'), cfg.StrOpt('cpu_dedicated_set')],
    'libvirt': [
        cfg.BoolOpt('cpu_power_management', default=False),
        cfg.StrOpt('cpu_power_management_strategy', default='cpu_state'),
    ],
}


def _parse(name: str, spec: Optional[str]) -> cpus.CPUSet:
    try:
        parsed = cpus.parse(spec or '')
    except cpus.InvalidCPUSet as error:
        raise our_conf.InvalidConfig(f'Invalid {name}: {error}') from error
    if spec and not parsed:
        raise our_conf.InvalidConfig(f'Invalid {name}: {spec!r} has no CPUs')
    return parsed


def host_cpus(conf: cfg.ConfigOpts, isolated: cpus.CPUSet) -> cpus.HostCPUs:
    """Return the host's CPU sets.

    :param conf: Nova's configuration, or the result of ``conf.load()``.
    :param isolated: the CPUs under ``isolcpus``.
    :raises InvalidConfig: naming the option that has a bad value.
    """
    try:
        mix = conf.compute.cpu_priority_mix_enable
        legacy = _parse('[DEFAULT] vcpu_pin_set', conf.vcpu_pin_set)
        shared = _parse(
            '[compute] cpu_shared_set', conf.compute.cpu_shared_set
        )
        dedicated = _parse(
            '[compute] cpu_dedicated_set', conf.compute.cpu_dedicated_set
        )
    except cfg.Error as error:
        raise our_conf.InvalidConfig(str(error)) from error
    if legacy:
        # Pinned and floating VMs then use one pool: there is nothing to lend.
        return cpus.HostCPUs(shared=legacy, emulator=shared)
    return cpus.divide(shared, dedicated, mix, isolated)


def power_strategy(conf: cfg.ConfigOpts) -> Optional[str]:
    """Return how Nova powers down unused dedicated CPUs, if it does."""
    # Nova has these options from 27.0.0.
    if not getattr(conf.libvirt, 'cpu_power_management', False):
        return None
    return conf.libvirt.cpu_power_management_strategy
