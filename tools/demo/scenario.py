"""The demo's flavors and servers, and the table that describes them."""

from typing import Iterable, NamedTuple, Optional

from lxml import etree
import prettytable

from nova_priority import cpus
from nova_priority import domain
from nova_priority import lent_flavor

FLAVORS = {
    'high': {
        'hw:cpu_policy': 'dedicated',
        'hw:cpu_priority': 'high',
        'hw:emulator_threads_policy': 'share',
    },
    'low': {'hw:cpu_priority': 'low'},
    'plain': {},
    'wide': {'hw:cpu_priority': 'low'},
    'lent': lent_flavor.extra_specs(2),
}
#: The others have one vCPU, as the host has one shared CPU.
VCPUS = {'wide': 2, 'lent': 2}


class Server(NamedTuple):
    name: str
    flavor: str
    hint: Optional[str] = None


HIGH = Server('high', 'high')
ORDINARY = Server('ordinary', 'plain')
LENT = Server('lent', 'lent')
# Several, because one would just sit on the shared CPU.
LOWS = (Server('low-1', 'low'), Server('low-2', 'plain', hint='low'), LENT)
#: What stock Nova has no host for.
TOO_WIDE = Server('too-wide', 'wide')
SERVERS = (*LOWS, ORDINARY, HIGH)


def describe_host(dedicated: int, shared: int) -> str:
    return (
        f'The host has cpu_dedicated_set = {dedicated}, '
        f'cpu_shared_set = {shared} and mixing on. It sells its lent CPU '
        'twice over.'
    )


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    grid = prettytable.PrettyTable(list(header), align='l')
    grid.add_rows([list(row) for row in rows])
    return grid.get_string()


def placement_table(domains: dict[Server, etree._Element]) -> str:
    """Show where each server's domain XML puts it."""
    rows = []
    for server in (HIGH, ORDINARY, *LOWS):
        root = domains[server]
        (cpuset, *_) = root.xpath('cputune/vcpupin/@cpuset') or root.xpath(
            'vcpu/@cpuset'
        )
        rows.append(
            (
                server.name,
                server.flavor,
                root.findtext('vcpu'),
                f'priority={server.hint}' if server.hint else '',
                root.findtext('resource/partition', domain.PARTITIONS[None]),
                cpus.to_spec(cpus.parse(cpuset)),
            )
        )
    header = 'Server', 'Flavor', 'vCPUs', 'Hint', 'Partition', 'CPUs'
    return table(header, rows)
