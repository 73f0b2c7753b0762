"""Check the priority of a new server, and store its hint.

``_provision_instances`` is the first place that has both the hints and the
resolved topology, and it comes before any quota check or database row.
"""

import types
from typing import Any

from oslo_log import log as logging

from nova_priority import priority
from nova_priority.overrides import admission
from nova_priority.overrides import billing
from nova_priority.overrides import cpu_policy
from nova_priority.overrides import wrapping

LOG = logging.getLogger(__name__)


def _provision_instances(call: wrapping.Call) -> Any:
    context = call.get('context')
    flavor = call.get('flavor', 'instance_type')
    options = call.get('base_options')
    hints = call.get('filter_properties').get('scheduler_hints') or {}
    if priority.HINT not in hints and admission.is_plain(flavor):
        return call.proceed()

    hint = None
    with admission.as_bad_request():
        if priority.HINT in hints:
            hint = priority.parse(hints[priority.HINT], priority.FROM_HINT)
            admission.authorize_hint(context, hint, flavor, owner=context)
        policy = cpu_policy.of_request(
            flavor,
            call.get('boot_meta').get('properties') or {},
            options['numa_topology'],
        )
        admission.validate(hint, flavor, policy, options['numa_topology'])
    if hint:
        options['system_metadata'][priority.METADATA_KEY] = hint
        billing.show(options['metadata'], hint)
    return call.proceed()


def override(module: types.ModuleType) -> None:
    wrapping.wrap(module.API, '_provision_instances', _provision_instances)
    LOG.info('nova-priority is active in the compute API')
