"""The Bitbrains traces, and hosts that are filled from them.

A file has a column for each VM. Its first row gives the VMs' vCPUs, and each
later row five minutes of use, in thousandths of those vCPUs.
"""

import csv
import lzma
import pathlib
import random
import statistics
from typing import Iterable, Iterator, NamedTuple

#: The dedicated CPUs of a host.
CPUS = 80
MONTHS = {
    'July': 'bitbrains-2013-07.csv.xz',
    'August': 'bitbrains-2013-08.csv.xz',
}

_BUSY_SHARE = 0.05


class VM(NamedTuple):
    name: str
    cpus: int
    #: In CPUs. An empty field counts as 0.
    use: list[float]


def load(path: pathlib.Path) -> list[VM]:
    with lzma.open(path, 'rt', encoding='ascii', newline='') as file:
        columns = list(zip(*csv.reader(file)))
    vms = []
    for number, (size, *cells) in enumerate(columns):
        # Equal values share one object, which saves most of the memory.
        cpus = {cell: int(cell or 0) * int(size) / 1000 for cell in set(cells)}
        vms.append(VM(str(number), int(size), [cpus[cell] for cell in cells]))
    return vms


def busy(vms: Iterable[VM]) -> list[VM]:
    """Leave out the VMs that are nearly idle."""
    return [
        vm for vm in vms if statistics.fmean(vm.use) >= _BUSY_SHARE * vm.cpus
    ]


def hosts(vms: list[VM], seed: int) -> Iterator[list[VM]]:
    """Fill one host after another with whole VMs, in a random order.

    A host is full when the next VM does not fit. The last host is not full,
    and is left out.
    """
    host: list[VM] = []
    for vm in random.Random(seed).sample(vms, len(vms)):
        if sum(each.cpus for each in host) + vm.cpus > CPUS:
            yield host
            host = []
        host.append(vm)
