"""Send a server that draws on lent CPUs only to a host that sells them.

A host that has lost this package keeps its inventory in Placement, but not its
stats. This is no filter, because a forced host skips those.
"""

import types
from typing import Any

from nova.scheduler import utils
from oslo_log import log as logging

from nova_priority import stats
from nova_priority.overrides import wrapping
from nova_priority.scheduler import request

LOG = logging.getLogger(__name__)


def _get_filtered_hosts(call: wrapping.Call) -> Any:
    hosts = call.proceed()
    spec = call.get('spec_obj')
    if not request.is_lent(spec) or utils.request_is_rebuild(spec):
        return hosts
    selling = []
    for host in hosts or ():
        if stats.sells(host.stats):
            selling.append(host)
        else:
            LOG.info(
                'Skipping %s, which does not sell lent CPUs at present',
                host.host,
            )
    return selling


def override(module: types.ModuleType) -> None:
    wrapping.wrap(
        module.HostManager, 'get_filtered_hosts', _get_filtered_hosts
    )
