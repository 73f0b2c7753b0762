"""Check the host's settings for mixing, and report its state."""

import types
from typing import Any, Dict

from nova import exception
import nova.conf
from oslo_log import log as logging
from oslo_utils import timeutils

import nova_priority
from nova_priority import conf as our_conf
from nova_priority import cpus
from nova_priority import mixing
from nova_priority import stats
from nova_priority.conf import compute as compute_conf
from nova_priority.conf import inventory as inventory_conf
from nova_priority.host import enforcers
from nova_priority.host import sighting
from nova_priority.host import topology
from nova_priority.overrides import loader
from nova_priority.overrides import seller
from nova_priority.overrides import wrapping

CONF = nova.conf.CONF
CONF.register_opts(inventory_conf.OPTS['priority'], group='priority')
LOG = logging.getLogger(__name__)


def runs_qemu() -> bool:
    return CONF.libvirt.virt_type in ('kvm', 'qemu')


def get_cpus(driver: Any) -> cpus.HostCPUs:
    """Return the CPU sets that a driver started with."""
    if driver._priority_cpus is None:
        driver._priority_cpus = compute_conf.host_cpus(
            CONF, topology.isolated_cpus()
        )
    return driver._priority_cpus


def _init_host(call: wrapping.Call) -> Any:
    if not runs_qemu():
        return call.proceed()
    driver = call.get('self')
    # Check first, because Nova's own init_host can take CPUs offline.
    if CONF.compute.cpu_priority_mix_enable:
        _check_mixing(get_cpus(driver))
    driver._priority_seller = _make_seller(driver)
    result = call.proceed()
    if not enforcers.find():
        LOG.warning(
            'Found nothing on this host that enforces priority. Low VMs will '
            'not give way to other VMs, and without systemd no priority VM '
            "can start. Run 'nova-priority install' where libvirt runs, then "
            "'nova-priority check'."
        )
    LOG.info(
        'nova-priority is active, with the seams %(seams)s. CPUs lent to low '
        'VMs: %(lent)s',
        {
            'seams': ', '.join(seam.name for seam in loader.active_seams()),
            'lent': cpus.to_spec(get_cpus(driver).lent) or 'none',
        },
    )
    return result


def _check_mixing(host: cpus.HostCPUs) -> None:
    for obstacle in mixing.obstacles(
        host, topology.isolated_cpus(), compute_conf.power_strategy(CONF)
    ):
        message = f'{obstacle.cause} {obstacle.fix}'
        if obstacle.fatal:
            raise exception.InvalidConfiguration(message)
        LOG.warning(message)


def _make_seller(driver: Any) -> seller.Seller:
    try:
        options = inventory_conf.read(CONF)
    except our_conf.InvalidConfig as error:
        raise exception.InvalidConfiguration(str(error)) from error
    if options.mode == inventory_conf.OFF:
        return seller.Seller(options, cpus.HostCPUs())
    if not loader.can_sell():
        raise exception.InvalidConfiguration(
            '[priority] low_inventory needs patches that this Nova lacks. '
            'Apply the rest of the series, or turn the option off.'
        )
    host = get_cpus(driver)
    if not host.lent:
        LOG.warning('%s %s', *mixing.NOTHING_TO_SELL)
    return seller.Seller(options, host)


def _get_available_resource(call: wrapping.Call) -> Dict[str, Any]:
    resources = call.proceed()
    if runs_qemu():
        resources.setdefault('stats', {}).update(
            **stats.dump(get_cpus(call.get('self'))),
            **stats.dump_state(
                nova_priority.__version__,
                _protection(),
                timeutils.utcnow_ts(),
                CONF.update_resources_interval,
            ),
        )
    return resources


def _protection() -> str:
    try:
        return sighting.low_partition()
    except Exception as error:
        # An error here would stop the host from reporting its resources.
        LOG.debug('Cannot read the low partition: %s', error)
        return stats.UNKNOWN


def override(module: types.ModuleType) -> None:
    driver = module.LibvirtDriver
    driver._priority_cpus = None
    wrapping.wrap(driver, 'init_host', _init_host)
    wrapping.wrap(driver, 'get_available_resource', _get_available_resource)
