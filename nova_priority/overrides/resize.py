"""Check a server's priority against the new flavor of a resize."""

import inspect
import types
from typing import Any

from nova import exception
from nova.compute import flavors

from nova_priority import priority
from nova_priority.overrides import admission
from nova_priority.overrides import wrapping


def _resize(call: wrapping.Call) -> Any:
    # A cold migration has no flavor_id.
    if call.get('flavor_id'):
        _check(
            call.get('context'), call.get('instance'), call.get('flavor_id')
        )
    return call.proceed()


def _get_flavor(context: Any, flavor_id: str) -> Any:
    """Look a flavor up in the same way as Nova's resize does."""
    lookup = flavors.get_flavor_by_flavor_id
    # Before 34.0.0 the context is optional. Resize leaves it out there, and
    # so sees private flavors too.
    if inspect.signature(lookup).parameters['ctxt'].default is None:
        context = None
    return lookup(ctxt=context, flavorid=flavor_id, read_deleted='no')


def _check(context: Any, instance: Any, flavor_id: str) -> None:
    try:
        flavor = _get_flavor(context, flavor_id)
    except exception.FlavorNotFound:
        # Nova's own resize reports that error.
        return
    hint = priority.normalize(
        instance.system_metadata.get(priority.METADATA_KEY)
    )
    if hint is None and admission.is_plain(flavor):
        return
    with admission.as_bad_request():
        admission.validate_existing(hint, flavor, instance)
    of_flavor = priority.effective(None, flavor.extra_specs)
    if hint and of_flavor not in (None, hint):
        # Otherwise a tenant could use a resize to get round a policy rule
        # that allows a hint only with some flavors.
        admission.authorize_hint(context, hint, flavor, owner=instance)


def override(module: types.ModuleType) -> None:
    wrapping.wrap(module.API, 'resize', _resize)
