"""Flavors that draw on lent CPUs, and which servers may have them."""

import re
import reprlib
from typing import Dict, Mapping, Optional

from nova_priority import priority

RESOURCE_CLASS = 'CUSTOM_LOW_PRIORITY_VCPU'
EXTRA_SPEC = f'resources:{RESOURCE_CLASS}'
NO_VCPU = 'resources:VCPU'

# Nova would skip the class in another letter case, and the server would then
# count against no CPUs at all.
_ANY_SPELLING = re.compile(
    rf'\s*resources[^:]*:\s*{RESOURCE_CLASS}\s*', re.IGNORECASE
)
_VCPU_IN_A_GROUP = re.compile('resources[^:]+:VCPU')


def extra_specs(vcpus: int) -> Dict[str, str]:
    """Return the extra specs of a flavor of this size."""
    return {
        priority.EXTRA_SPEC: priority.LOW,
        NO_VCPU: '0',
        EXTRA_SPEC: str(vcpus),
    }


def is_lent(specs: Mapping[str, str]) -> bool:
    """Tell whether a flavor names the class, rightly or not."""
    return any(map(_ANY_SPELLING.fullmatch, specs))


def validate(
    name: Optional[str], vcpus: int, specs: Mapping[str, str], has_numa: bool
) -> None:
    """Raise InvalidPriority if a server misuses the class.

    :param name: the priority that the server would have.
    :param has_numa: whether its flavor or its image gives it a NUMA topology.
    """
    fault = is_lent(specs) and _fault(name, vcpus, specs, has_numa)
    if fault:
        raise priority.InvalidPriority(
            f'The flavor asks for {RESOURCE_CLASS}, but {fault}.'
        )


def _fault(
    name: Optional[str], vcpus: int, specs: Mapping[str, str], has_numa: bool
) -> Optional[str]:
    for key in filter(_ANY_SPELLING.fullmatch, specs):
        if key != EXTRA_SPEC:
            return (
                f'as {key!r}. Write it as {EXTRA_SPEC}, in that letter case '
                'and outside any numbered group'
            )
    if name != priority.LOW:
        return (
            f'the server would be {name or priority.ORDINARY}, and only a low '
            f'one may use lent CPUs. Set {priority.EXTRA_SPEC}=low on the '
            'flavor and give the server no other priority, or use a flavor '
            'without that class'
        )
    if _amount(specs[EXTRA_SPEC]) != vcpus:
        return (
            f'the amount is {reprlib.repr(specs[EXTRA_SPEC])} and the flavor '
            f'has {vcpus} vCPUs. Set {EXTRA_SPEC}={vcpus}'
        )
    if _amount(specs.get(NO_VCPU, '')) != 0:
        return f'it would be charged VCPU as well. Set {NO_VCPU}=0'
    for key in filter(_VCPU_IN_A_GROUP.fullmatch, specs):
        if _amount(specs[key]) != 0:
            return f'it would be charged VCPU as well. Remove {key}'
    if has_numa:
        return (
            'the server would have a NUMA topology, which Nova fits to the '
            'shared CPUs alone. Remove hw:numa_nodes, hw:mem_page_size and '
            'hw:pmem from the flavor, and hw_numa_nodes and hw_mem_page_size '
            'from the image, or use a flavor without that class'
        )
    return None


def _amount(text: str) -> Optional[int]:
    """Read an amount as Nova does."""
    try:
        return int(text)
    except ValueError:
        return None
