"""The lines that an operator copies from ``plan``."""

from typing import Mapping

from nova_priority import cpus
from nova_priority import lent_flavor
from nova_priority import priority
from nova_priority import sizing

_HIGH = {
    priority.EXTRA_SPEC: priority.HIGH,
    'hw:cpu_policy': priority.DEDICATED,
    'hw:emulator_threads_policy': 'share',
}
# With the policy stated, no image can pin the server.
_LOW = {priority.EXTRA_SPEC: priority.LOW, 'hw:cpu_policy': priority.SHARED}
_USUAL_VCPUS = 8
_MB_PER_VCPU = 1024


def nova_conf(plan: sizing.Plan) -> str:
    return (
        '[DEFAULT]\n'
        f'cpu_allocation_ratio = {plan.allocation_ratio}\n\n'
        '[compute]\n'
        f'cpu_dedicated_set = {cpus.to_spec(plan.dedicated)}\n'
        f'cpu_shared_set = {cpus.to_spec(plan.shared)}\n'
        'cpu_priority_mix_enable = True'
    )


def selling_conf(sale: sizing.Sale) -> str:
    return (
        '[priority]\n'
        'low_inventory = fixed\n'
        f'low_allocation_ratio = {sale.ratio}'
    )


def flavors(plan: sizing.Plan, sale: sizing.Sale) -> str:
    """Return commands that create one flavor of each kind that fits."""
    high, low, lent = (
        min(largest, _USUAL_VCPUS)
        for largest in (
            len(plan.dedicated),
            plan.largest_low_flavor,
            sale.largest_flavor,
        )
    )
    return '\n'.join(
        _create(name, vcpus, specs)
        for name, vcpus, specs in (
            ('high', high, _HIGH),
            ('low', low, _LOW),
            ('lent', lent, {**_LOW, **lent_flavor.extra_specs(lent)}),
        )
        if vcpus
    )


def _create(name: str, vcpus: int, specs: Mapping[str, str]) -> str:
    lines = [
        f'openstack flavor create {name}.{vcpus} --vcpus {vcpus} '
        f'--ram {vcpus * _MB_PER_VCPU} --disk 10',
        *(f'    --property {key}={value}' for key, value in specs.items()),
    ]
    return ' \\\n'.join(lines)
