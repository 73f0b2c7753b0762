"""The provider of a compute node's lent CPUs, in Placement.

It is a child of the node's own provider. Stock Nova replaces the inventory of
the root, and would fail each build once that dropped a class in use. It leaves
a child alone.
"""

from typing import Any, Dict, NamedTuple, Optional
import uuid

from nova_priority import inventory
from nova_priority import lent_flavor

# The first in which all of an inventory may be reserved.
_MICROVERSION = '1.26'
# Each claim of the class changes the generation, and so undoes an attempt.
_ATTEMPTS = 4


class PlacementError(Exception):
    """Placement has refused a request."""


class _Conflict(PlacementError):
    """The provider has changed since it was read."""


class State(NamedTuple):
    #: None while there is no provider.
    generation: Optional[int] = None
    stored: Optional[inventory.Inventory] = None
    #: The vCPUs that each server or migration holds.
    sold: Dict[str, int] = {}


class Provider:
    """:param client: a SchedulerReportClient."""

    def __init__(self, client: Any, context: Any, node_uuid: str) -> None:
        self._client = client
        self._context = context
        self._node_url = f'/resource_providers/{node_uuid}'
        self._node_uuid = node_uuid
        self.uuid = str(
            uuid.uuid5(uuid.UUID(node_uuid), lent_flavor.RESOURCE_CLASS)
        )
        self._url = f'/resource_providers/{self.uuid}'

    def offer(self, wanted: Optional[inventory.Inventory]) -> int:
        """Store an inventory that also holds what is sold, and return that.

        :param wanted: None removes the provider, once nothing uses it.
        """
        for attempts_left in reversed(range(_ATTEMPTS)):
            state = self._read()
            sold = list(state.sold.values())
            try:
                self._store(state, inventory.covering(wanted, sold))
                break
            except _Conflict:
                if not attempts_left:
                    raise
        return sum(sold)

    def make_room(self, consumer: str, vcpus: int) -> None:
        """Widen the inventory for a server that already runs on the host."""
        state = self._read()
        sold = list({**state.sold, consumer: vcpus}.values())
        self._store(state, inventory.covering(state.stored, sold))

    def delete(self) -> None:
        self._request('delete', self._url, may_be_absent=True)

    def usages_of_node(self) -> Dict[str, int]:
        """Return the usage of each class that the node's own provider has."""
        return self._request('get', f'{self._node_url}/usages')['usages']

    def _read(self) -> State:
        # We write with this generation. So Placement refuses the write if
        # anything has been sold since, and the capacity never falls short.
        held = self._request(
            'get', f'{self._url}/allocations', may_be_absent=True
        )
        if held is None:
            return State()
        found = self._request('get', f'{self._url}/inventories')['inventories']
        fields = found.get(lent_flavor.RESOURCE_CLASS)
        return State(
            held['resource_provider_generation'],
            fields
            and inventory.Inventory(
                *(fields[name] for name in inventory.Inventory._fields)
            ),
            {
                consumer: each['resources'][lent_flavor.RESOURCE_CLASS]
                for consumer, each in held['allocations'].items()
            },
        )

    def _store(
        self, state: State, wanted: Optional[inventory.Inventory]
    ) -> None:
        if wanted is None:
            try:
                self.delete()
            finally:
                # From 26.0.0, a provider that is cached but gone fails each
                # claim. It may be gone even if we got no answer.
                self._client.clear_provider_cache()
            return
        if wanted.matches(state.stored):
            return
        if state.stored is None:
            path = f'/resource_classes/{lent_flavor.RESOURCE_CLASS}'
            self._request('put', path, None)
        generation = state.generation
        if generation is None:
            generation = self._create()
        body = {
            'resource_provider_generation': generation,
            'inventories': {lent_flavor.RESOURCE_CLASS: wanted._asdict()},
        }
        self._request('put', f'{self._url}/inventories', body)

    def _create(self) -> int:
        node_name = self._request('get', self._node_url)['name']
        body = {
            'uuid': self.uuid,
            'name': f'{node_name}_LOW_PRIORITY_VCPU',
            'parent_provider_uuid': self._node_uuid,
        }
        return self._request('post', '/resource_providers', body)['generation']

    def _request(
        self, method: str, path: str, *body: Any, may_be_absent: bool = False
    ) -> Any:
        """Return the answer's body, or None for a 404 that is allowed."""
        response = getattr(self._client, method)(
            path,
            *body,
            version=_MICROVERSION,
            global_request_id=self._context.global_id,
        )
        if response.status_code == 404 and may_be_absent:
            return None
        if not response:
            kind = _Conflict if response.status_code == 409 else PlacementError
            raise kind(
                f'Placement answered {response.status_code} to '
                f'{method.upper()} {path}: {response.text}'
            )
        return response.json() if response.text else {}
