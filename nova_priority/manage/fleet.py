"""List the compute nodes of all cells."""

from typing import Any, Dict, Iterator, List, NamedTuple, Tuple

from nova import objects
from nova import servicegroup

from nova_priority.manage import cells


class Node(NamedTuple):
    host: str
    cell: str
    #: Whether Nova holds its nova-compute to be up.
    is_up: bool
    stats: Dict[str, str]


def get_all() -> Tuple[List[Node], Dict[str, cells.DatabaseDown]]:
    """Return the nodes, and by name the cells that are down.

    Priority needs QEMU, so Ironic's nodes and other drivers' are left out.
    """
    found: List[Node] = []
    errors = {}
    for cell in cells.get_all():
        if cell.is_cell0():
            continue
        name = cell.name or cell.uuid
        try:
            found += sorted(_nodes(cell, name), key=lambda node: node.host)
        except cells.DatabaseDown as error:
            errors[name] = error
    return found, errors


def _nodes(cell: Any, name: str) -> Iterator[Node]:
    with cells.target(cell) as context:
        nodes = objects.ComputeNodeList.get_all(context)
        services = objects.ServiceList.get_by_binary(
            context, 'nova-compute', include_disabled=True
        )
    group = servicegroup.API()
    up = {each.host for each in services if group.service_is_up(each)}
    for node in nodes:
        if node.hypervisor_type == 'QEMU':
            yield Node(node.host, name, node.host in up, node.stats or {})
