"""Change or clear a server's own priority."""

from typing import Any, NamedTuple, Optional

from nova import exception
from nova import objects
from nova.compute import vm_states
import nova.conf

from nova_priority import priority
from nova_priority.manage import cells
from nova_priority.manage import servers
from nova_priority.overrides import admission
from nova_priority.overrides import billing

#: The name under which Nova lists a change among a server's actions.
ACTION = 'set_priority'

# Nova builds a new domain only for some operations.
_TAKES_EFFECT = {
    vm_states.STOPPED: 'at its next start',
    vm_states.SHELVED: 'when it is unshelved',
    vm_states.SHELVED_OFFLOADED: 'when it is unshelved',
    vm_states.SOFT_DELETED: 'when it is restored',
}
_WHEN_RUNNING = 'at its next hard reboot, stop and start, or move'


class Refused(Exception):
    """The server is gone, or its priority cannot be changed at present."""


class Change(NamedTuple):
    server: servers.Server
    previous: Optional[str]
    #: When the guest gets the new priority. None if it has it already.
    takes_effect: Optional[str]


def set_priority(uuid: str, name: Optional[str]) -> Change:
    """Give a server a priority of its own, or clear it if the name is None.

    Repeating this after a failure completes the change.
    """
    cell = _find_cell(uuid)
    with cells.target(cell) as context:
        try:
            instance = objects.Instance.get_by_uuid(
                context, uuid, expected_attrs=list(cells.PRIORITY_ATTRS)
            )
        except exception.InstanceNotFound:
            raise Refused(f'Server {uuid} has been deleted.') from None
    previous = servers.describe(instance, cell).priority
    check(instance, name)
    store(instance, cell, name)
    _update_request_spec(uuid, name)
    server = servers.describe(instance, cell)
    if not server.pending_change:
        return Change(server, previous, None)
    when = _TAKES_EFFECT.get(instance.vm_state, _WHEN_RUNNING)
    return Change(server, previous, when)


def check(instance: Any, name: Optional[str]) -> None:
    """Raise unless a server may be given this priority now."""
    if instance.task_state or instance.vm_state == vm_states.BUILDING:
        raise _busy(instance.uuid, instance.task_state or instance.vm_state)
    if instance.vm_state == vm_states.RESIZED:
        # A revert would bring back a flavor that was not checked.
        raise Refused(
            f'Server {instance.uuid} is being resized or migrated. Confirm or '
            'revert that, then try again.'
        )
    admission.validate_existing(name, instance.flavor, instance)


def store(instance: Any, cell: Any, name: Optional[str]) -> None:
    """Write the priority, unless the server changed since it was checked."""
    with cells.target(cell):
        billing.show(instance.metadata, name)
    if instance.system_metadata.get(priority.METADATA_KEY) == name and (
        'metadata' not in instance.obj_what_changed()
    ):
        return
    old = servers.describe(instance, cell).priority or priority.ORDINARY
    metadata = instance.system_metadata
    if name:
        metadata[priority.METADATA_KEY] = name
    else:
        metadata.pop(priority.METADATA_KEY, None)
    new = servers.describe(instance, cell).priority or priority.ORDINARY
    of_guest = metadata.pop(priority.PENDING_KEY, old)
    if of_guest != new:
        metadata[priority.PENDING_KEY] = of_guest
    try:
        with cells.target(cell) as context:
            instance.save(
                expected_vm_state=[instance.vm_state],
                expected_task_state=[None],
            )
            _record(context, instance, f'priority_{old}_to_{new}')
    except exception.InstanceNotFound:
        raise Refused(f'Server {instance.uuid} has been deleted.') from None
    except exception.InstanceUpdateConflict:
        raise _busy(instance.uuid, 'changing state') from None


def _record(context: Any, instance: Any, event: str) -> None:
    """Add the change to what ``openstack server event list`` shows."""
    # Nova's API fails to show an event that lacks a host or a project.
    uuid, context.project_id = instance.uuid, instance.project_id
    objects.InstanceAction.action_start(
        context, uuid, ACTION, want_result=False
    )
    objects.InstanceActionEvent.event_start(
        context, uuid, event, want_result=False, host=nova.conf.CONF.host
    )
    objects.InstanceActionEvent.event_finish(
        context, uuid, event, want_result=False
    )


def _busy(uuid: str, state: str) -> Refused:
    return Refused(
        f'Server {uuid} is busy ({state}). Try again when that has ended.'
    )


def _find_cell(uuid: str) -> Any:
    try:
        with cells.api() as context:
            mapping = objects.InstanceMapping.get_by_instance_uuid(
                context, uuid
            )
    except exception.InstanceMappingNotFound:
        raise Refused(
            f"There is no server {uuid}. 'nova-priority server list' shows "
            'their IDs.'
        ) from None
    if mapping.cell_mapping is None:
        if mapping.queued_for_delete:
            raise Refused(f'Server {uuid} has been deleted.')
        raise _busy(uuid, 'scheduling')
    if mapping.cell_mapping.is_cell0():
        raise Refused(
            f'Server {uuid} was never given a host and cannot start. Create '
            'it again, with the priority that you want.'
        )
    return mapping.cell_mapping


def _update_request_spec(uuid: str, name: Optional[str]) -> None:
    """Update the hint that the scheduler and ``server adopt`` read."""
    try:
        with cells.api() as context:
            spec = objects.RequestSpec.get_by_instance_uuid(context, uuid)
            stored = 'scheduler_hints' in spec and spec.scheduler_hints or {}
            hints = {k: v for k, v in stored.items() if k != priority.HINT}
            if name:
                hints[priority.HINT] = [name]
            if hints != stored:
                spec.scheduler_hints = hints
                spec.save()
    except exception.RequestSpecNotFound:
        # Servers from before Mitaka may have none, and then have no hints.
        pass
    except cells.DatabaseDown as error:
        raise cells.DatabaseDown(
            f'{error} The server has changed but its request spec has not: '
            'run this command again.'
        ) from error
