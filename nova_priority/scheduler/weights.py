"""Prefer the hosts that suit a VM's priority."""

from typing import Any, List, Sequence

import nova.conf
from nova.scheduler import utils
from nova.scheduler import weights

from nova_priority import priority
from nova_priority import stats
from nova_priority.conf import scheduler as scheduler_conf
from nova_priority.scheduler import request

CONF = nova.conf.CONF
CONF.register_opts(scheduler_conf.OPTS['priority'], group='priority')


class PriorityWeigher(weights.BaseHostWeigher):
    """Prefer a host that mixes for a low VM.

    For one on lent CPUs, prefer the host with the most of those left to sell.
    For a high VM, prefer a host where it fits without memory overcommit.
    """

    minval = 0
    maxval = 1

    def weight_multiplier(self, host_state: Any) -> float:
        return utils.get_weight_multiplier(
            host_state,
            'priority_weight_multiplier',
            CONF.priority.weight_multiplier,
        )

    def weigh_objects(self, weighed: Sequence[Any], spec: Any) -> List[float]:
        return self._weigh([entry.obj for entry in weighed], spec)

    def _weigh_object(self, host_state: Any, spec: Any) -> float:
        return self._weigh([host_state], spec)[0]

    @staticmethod
    def _weigh(hosts: Sequence[Any], spec: Any) -> List[float]:
        name = request.get_priority(spec)
        if name == priority.HIGH:
            memory_mb = spec.memory_mb
            return [
                float(request.has_unsold_memory(host, memory_mb))
                for host in hosts
            ]
        if request.is_lent(spec):
            left = [request.left_to_sell(host, spec.vcpus) for host in hosts]
            most = max([1, *left])
            return [each / most for each in left]
        if name == priority.LOW:
            return [float(stats.mixes(host.stats)) for host in hosts]
        return [0.0] * len(hosts)
