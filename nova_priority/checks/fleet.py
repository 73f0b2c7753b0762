"""``check --fleet``: judge each compute node by what it last reported."""

from typing import List, NamedTuple, Optional

from oslo_utils import timeutils

from nova_priority import stats
from nova_priority.checks import base
from nova_priority.host import protection
from nova_priority.manage import fleet

STOCK = 'stock'

_CHECK_THERE = "Run 'nova-priority check' on that host."
_PROBE_THERE = "Run 'nova-priority check --probe' on that host."
_READ_LOG = "Read nova-compute's log on that host."


class Row(NamedTuple):
    """The names are public: they are in the JSON. None means unknown."""

    host: Optional[str]
    cell: Optional[str]
    #: Of this package, or STOCK.
    version: Optional[str]
    mixing: Optional[bool]
    protection: str
    result: str
    details: str
    fix: Optional[str]


def examine() -> List[Row]:
    nodes, errors = fleet.get_all()
    rows = [_row(node) for node in nodes]
    for cell, error in errors.items():
        fix = 'Run the command again when the database answers.'
        rows.append(_unknown(None, cell, str(error), fix))
    return rows or [
        _unknown(
            None,
            None,
            'No cell has a compute node that runs QEMU or KVM.',
            "Start nova-compute, and see 'nova-manage cell_v2 list_cells'.",
        )
    ]


def _unknown(
    host: Optional[str], cell: Optional[str], details: str, fix: str
) -> Row:
    found = base.unknown(details, fix)
    return Row(host, cell, None, None, stats.UNKNOWN, *found)


def _row(node: fleet.Node) -> Row:
    host, cell = node.host, node.cell
    if not node.is_up:
        return _unknown(host, cell, 'Its nova-compute is down.', _READ_LOG)
    if stats.is_stale(node.stats, timeutils.utcnow_ts()):
        return _unknown(
            host,
            cell,
            'Its nova-compute is up, but has stopped updating its record.',
            f'{_READ_LOG} Compare its clock with this one.',
        )
    if not stats.knows_priority(node.stats):
        found = base.warning(
            'It runs stock Nova, where every VM is an ordinary one.',
            f'If it should have priority, install the package. {_CHECK_THERE}',
        )
        return Row(host, cell, STOCK, False, protection.NONE, *found)
    mixes = stats.mixes(node.stats)
    seen = node.stats.get(stats.PROTECTION_KEY)
    return Row(
        host,
        cell,
        stats.version(node.stats),
        mixes,
        seen or stats.UNKNOWN,
        *_judge(seen, mixes),
    )


def _judge(seen: Optional[str], mixes: bool) -> base.CheckResult:
    if seen in (protection.IDLE, protection.QOS_LEVEL):
        return base.success('Its low partition is set to yield.')
    if seen == protection.WEIGHT:
        return base.warning(
            'Its low partition yields only by weight.', _CHECK_THERE
        )
    if seen == protection.NONE:
        return base.failure(
            'Its low VMs compete as equals'
            + (', on the CPUs of high VMs too.' if mixes else '.'),
            _CHECK_THERE,
            fatal=mixes,
        )
    if seen == stats.RELIEF:
        return base.warning(
            'The agent had suspended its protection, to relieve low VMs.',
            "Check again after the host's next update.",
        )
    if seen == stats.UNUSED:
        return base.unknown('It has no low partition yet.', _PROBE_THERE)
    reason = {
        None: 'This release does not report its protection.',
        stats.UNKNOWN: "Its nova-compute cannot see the host's cgroups.",
    }.get(seen, 'It reports a protection that this release does not know.')
    return base.unknown(reason, _CHECK_THERE)
