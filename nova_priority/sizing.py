"""How to split a host's CPUs into a dedicated and a shared set."""

import itertools
import math
from typing import Iterable, List, NamedTuple, Optional, Sequence

from nova_priority import cpus
from nova_priority import inventory

#: Overcommits that agree to this many decimals count as equal.
DECIMALS = 2


class Impossible(ValueError):
    """No split of these CPUs gives what was asked for."""


class Core(NamedTuple):
    """A core's SMT siblings, which always go to the same set."""

    threads: cpus.CPUSet
    node: int = 0
    #: Whether it is under ``isolcpus``, where the kernel balances no load.
    isolated: bool = False


class Plan(NamedTuple):
    dedicated: cpus.CPUSet
    shared: cpus.CPUSet
    allocation_ratio: float

    @property
    def overcommit(self) -> float:
        """The global overcommit: all vCPUs divided by all CPUs."""
        shared, dedicated = len(self.shared), len(self.dedicated)
        vcpus = self.allocation_ratio * shared + dedicated
        return round(vcpus / (shared + dedicated), DECIMALS)

    @property
    def low_vcpus(self) -> int:
        return inventory.vcpus_for(len(self.shared), self.allocation_ratio)

    @property
    def largest_low_flavor(self) -> int:
        """Nova reports the number of shared CPUs as VCPU's ``max_unit``."""
        return min(len(self.shared), self.low_vcpus)

    def meets(
        self, dedicated: Optional[int], overcommit: Optional[float]
    ) -> bool:
        """Tell whether this is what was asked for, not just the nearest."""
        return dedicated in (None, len(self.dedicated)) and (
            overcommit is None
            or round(overcommit, DECIMALS) == self.overcommit
        )


class Sale(NamedTuple):
    """What a host gains if it sells all of its lent CPUs."""

    ratio: float
    vcpus: int
    largest_flavor: int


def sale(cores: Iterable[Core], plan: Plan, ratio: float) -> Sale:
    isolated = threads([core for core in cores if core.isolated])
    host = cpus.divide(plan.shared, plan.dedicated, True, isolated)
    vcpus = inventory.vcpus_for(len(host.lent), ratio)
    return Sale(ratio, vcpus, min(len(host.low), vcpus))


def plain_cores(count: int) -> List[Core]:
    """Return a host with one NUMA node and no SMT."""
    return [Core(frozenset([cpu])) for cpu in range(count)]


def threads(cores: Iterable[Core]) -> cpus.CPUSet:
    return frozenset(cpu for core in cores for cpu in core.threads)


def without_count(cores: Sequence[Core], count: int) -> List[Core]:
    """Set aside at least this many CPUs: the first cores of each node."""
    ordered = sorted(
        cores, key=lambda core: (core.isolated, min(core.threads))
    )
    reserved: List[int] = []
    for core in _node_by_node(ordered):
        if len(reserved) < count:
            reserved.extend(core.threads)
    return without_set(cores, frozenset(reserved))


def without_set(cores: Sequence[Core], reserved: cpus.CPUSet) -> List[Core]:
    """Set aside these CPUs, with their siblings."""
    unknown = reserved - threads(cores)
    if unknown:
        raise Impossible(
            f'Cannot reserve CPUs {cpus.to_spec(unknown)}: the host has '
            f'{cpus.to_spec(threads(cores))}.'
        )
    return [core for core in cores if not core.threads & reserved]


def for_overcommit(
    cores: Sequence[Core], allocation_ratio: float, overcommit: float
) -> Plan:
    """Return the split nearest to an overcommit, or the lower one in a tie."""
    order, total = _sharing_order(cores), len(threads(cores))
    reached = {
        count: (allocation_ratio * count + total - count) / total
        for count in _shared_counts(order)
    }
    least = round(min(reached.values()), DECIMALS)
    most = round(max(reached.values()), DECIMALS)
    if not least <= round(overcommit, DECIMALS) <= most:
        span = (
            f'from {least:g} to {most:g}' if least < most else f'only {most:g}'
        )
        raise Impossible(
            f'An overcommit of {overcommit:g} is out of reach: with {total} '
            f'CPUs and an allocation ratio of {allocation_ratio:g} it can be '
            f'{span}. Change the target or the ratio.'
        )
    count = min(
        reached,
        # Round, so that a floating-point error cannot decide a tie.
        key=lambda n: (round(abs(reached[n] - overcommit), 9), reached[n], n),
    )
    return _split(order, count, allocation_ratio)


def for_dedicated(
    cores: Sequence[Core], allocation_ratio: float, dedicated: int
) -> Plan:
    """Return the split nearest to a number of dedicated CPUs."""
    order, total = _sharing_order(cores), len(threads(cores))
    counts = _shared_counts(order)
    if not counts[0] <= total - dedicated <= counts[-1]:
        raise Impossible(
            f'Cannot dedicate {dedicated} of {total} CPUs: the number can be '
            f'from {total - counts[-1]} to {total - counts[0]}, so that each '
            'NUMA node keeps a shared core.'
        )
    count = min(counts, key=lambda n: (abs(total - n - dedicated), n))
    return _split(order, count, allocation_ratio)


def for_both(cores: Sequence[Core], dedicated: int, overcommit: float) -> Plan:
    """Return the allocation ratio that gives a split this overcommit."""
    plan = for_dedicated(cores, 1, dedicated)
    total = len(plan.shared) + len(plan.dedicated)
    ratio = (overcommit * total - len(plan.dedicated)) / len(plan.shared)
    # Round up, because Placement rounds down and we would lose the last vCPU.
    scale = 10 ** (DECIMALS + 1)
    ratio = math.ceil(round(ratio * scale, 6)) / scale
    plan = plan._replace(allocation_ratio=ratio)
    if plan.low_vcpus < 1:
        raise Impossible(
            f'An overcommit of {overcommit:g} leaves no room for low VMs. '
            'Ask for 1 or more.'
        )
    return plan


def _node_by_node(cores: Iterable[Core]) -> List[Core]:
    """Deal the cores out, one from each node in turn."""
    by_node = itertools.groupby(
        sorted(cores, key=lambda core: core.node), lambda core: core.node
    )
    rounds = itertools.zip_longest(*[list(group) for _, group in by_node])
    return [core for dealt in rounds for core in dealt if core]


def _sharing_order(cores: Sequence[Core]) -> List[Core]:
    """Put the cores in the order in which they join the shared set."""
    return _node_by_node(
        sorted(cores, key=lambda core: (core.isolated, -min(core.threads)))
    )


def _shared_counts(order: Sequence[Core]) -> List[int]:
    """List the possible sizes of the shared set, smallest first."""
    nodes = max(len({core.node for core in order}), 1)
    sizes = list(itertools.accumulate(len(core.threads) for core in order))
    if len(sizes) <= nodes:
        raise Impossible(
            'Too few cores: a split needs a shared core on each NUMA node and '
            f'a dedicated one. That is {nodes + 1}, and the host can spare '
            f'{len(sizes)}. Reserve fewer CPUs, or plan for a larger host.'
        )
    return sizes[nodes - 1 : -1]


def _split(order: Sequence[Core], shared: int, ratio: float) -> Plan:
    in_order = [cpu for core in order for cpu in core.threads]
    if ratio * shared < 1:
        raise Impossible(
            f'An allocation ratio of {ratio:g} gives {shared} shared CPUs no '
            'whole vCPU for low VMs. Raise it.'
        )
    return Plan(
        frozenset(in_order[shared:]), frozenset(in_order[:shared]), ratio
    )
