"""The settings of a host that prevent mixing, or make it work less well."""

from typing import Iterator, NamedTuple, Optional

from nova_priority import cpus

#: A cause and its fix.
NOTHING_TO_SELL = (
    '[priority] low_inventory has no effect, because this host lends no CPUs.',
    'Set [compute] cpu_priority_mix_enable, cpu_dedicated_set and '
    'cpu_shared_set.',
)


class Obstacle(NamedTuple):
    #: Which setting is at fault: 'cpu sets', 'isolcpus' or 'power management'.
    topic: str
    cause: str
    fix: str
    #: Whether nova-compute must refuse to start.
    fatal: bool = False


def obstacles(
    host: cpus.HostCPUs, isolated: cpus.CPUSet, power_strategy: Optional[str]
) -> Iterator[Obstacle]:
    """List the obstacles on a host that has mixing turned on."""
    if power_strategy == 'cpu_state':
        yield Obstacle(
            'power management',
            '[compute] cpu_priority_mix_enable lends idle dedicated CPUs, '
            'but [libvirt] cpu_power_management takes them offline.',
            'Turn one of the two off, or set [libvirt] '
            'cpu_power_management_strategy = governor.',
            fatal=True,
        )
    elif power_strategy:
        yield Obstacle(
            'power management',
            '[libvirt] cpu_power_management slows down the unused dedicated '
            'CPUs that low VMs borrow.',
            'Turn it off to lend them at full speed.',
        )
    if not (host.shared and host.dedicated):
        yield Obstacle(
            'cpu sets',
            '[compute] cpu_priority_mix_enable has no effect on this host, '
            'which does not have both shared and dedicated CPUs.',
            'Set [compute] cpu_shared_set and cpu_dedicated_set, and leave '
            '[DEFAULT] vcpu_pin_set unset.',
        )
    elif host.dedicated & isolated:
        yield Obstacle(
            'isolcpus',
            f'The dedicated CPUs {cpus.to_spec(host.dedicated & isolated)} '
            'are not lent to low VMs: isolcpus stops load balancing there, '
            'so unpinned vCPUs would pile up on one CPU.',
            'Take them out of isolcpus on the kernel command line.',
        )
