"""Keep Placement's record of one host's lent CPUs up to date."""

import time
from typing import Dict, Optional

from oslo_log import log as logging

from nova_priority import cpus
from nova_priority import inventory
from nova_priority import lent_flavor
from nova_priority import stats
from nova_priority.conf import inventory as inventory_conf
from nova_priority.host import promise
from nova_priority.overrides import provider

LOG = logging.getLogger(__name__)


class Seller:
    def __init__(
        self, options: inventory_conf.Options, host: cpus.HostCPUs
    ) -> None:
        self._options = options
        self._host = host
        self._offer = inventory.Offer()
        self._had_forecast = True
        self.is_open = options.mode != inventory_conf.OFF and bool(host.lent)
        #: What to tell the scheduler, as of the last update that worked.
        self.stats: Dict[str, str] = {}

    def update(self, child: provider.Provider) -> None:
        wanted = self._wanted(child) if self.is_open else None
        sold = child.offer(wanted)
        self.stats = stats.dump_sales(wanted.capacity, sold) if wanted else {}

    def _wanted(self, child: provider.Provider) -> inventory.Inventory:
        lent = idle = len(self._host.lent)
        if self._options.mode == inventory_conf.FORECAST:
            idle = min(self._expected_idle(child), lent)
        before = self._offer
        self._offer = before.toward(idle, time.monotonic())
        if self._offer.cpus != before.cpus:
            LOG.info(
                'Offering %(offered)d of the %(lent)d lent CPUs as %(name)s',
                {
                    'offered': self._offer.cpus,
                    'lent': lent,
                    'name': lent_flavor.RESOURCE_CLASS,
                },
            )
        return inventory.Inventory(
            total=lent,
            reserved=lent - self._offer.cpus,
            allocation_ratio=self._options.ratio,
            max_unit=len(self._host.low),
        )

    def _expected_idle(self, child: provider.Provider) -> int:
        forecast = self._forecast()
        if forecast is None:
            return 0
        # The agent may have read other CPU sets than we have.
        unknown = max(forecast.cpus - len(self._host.lent), 0)
        return inventory.expected_idle(
            forecast.lendable_cpus - unknown,
            forecast.pinned_cpus,
            child.usages_of_node().get('PCPU', 0),
        )

    def _forecast(self) -> Optional[promise.Promise]:
        forecast = promise.read()
        if forecast is None and self._had_forecast:
            LOG.warning(
                'There is no recent forecast in /%s, so no more lent CPUs are '
                'sold. Start nova-priority-agent, and let nova-compute read '
                'that file.',
                promise.FILE,
            )
        self._had_forecast = forecast is not None
        return forecast
