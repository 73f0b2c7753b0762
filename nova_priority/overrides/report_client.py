"""Tell Nova's Placement client of the provider of lent CPUs."""

import types
from typing import Any

from oslo_log import log as logging

from nova_priority import lent_flavor
from nova_priority.overrides import provider
from nova_priority.overrides import wrapping

LOG = logging.getLogger(__name__)

_CLASS = lent_flavor.RESOURCE_CLASS


def _put_allocations(call: wrapping.Call) -> Any:
    """Move the class to its provider, for ``heal_allocations``.

    That command claims all of a flavor on the compute node's own provider.
    """
    client, context = call.get('self'), call.get('context')
    allocations = call.get('payload').get('allocations') or {}
    for uuid, held in list(allocations.items()):
        if _CLASS not in held['resources']:
            continue
        child = provider.Provider(client, context, uuid)
        try:
            if _CLASS in child.usages_of_node():
                continue
            child.make_room(
                call.get('consumer_uuid'), held['resources'][_CLASS]
            )
        except provider.PlacementError as error:
            # The claim then fails too, and Nova names the server.
            LOG.warning('Cannot make room for the lent vCPUs. %s', error)
        allocations[child.uuid] = {
            'resources': {_CLASS: held['resources'].pop(_CLASS)}
        }
    return call.proceed()


def _delete_resource_provider(call: wrapping.Call) -> Any:
    """Delete the child first. Train would leave it, and so its parent too."""
    try:
        provider.Provider(
            call.get('self'),
            call.get('context'),
            call.get('compute_node').uuid,
        ).delete()
    except Exception as error:
        # Later releases free what evacuated servers held, and try again.
        LOG.info('The provider of lent CPUs is not deleted yet. %s', error)
    return call.proceed()


def override(module: types.ModuleType) -> None:
    client = module.SchedulerReportClient
    wrapping.wrap(client, 'put_allocations', _put_allocations)
    wrapping.wrap(
        client, 'delete_resource_provider', _delete_resource_provider
    )
