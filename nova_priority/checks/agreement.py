"""The options on which nova-compute, the hook and the agent must agree.

Their files may have other names, as in a container, so values are compared.
"""

from typing import Any, List, Optional, Sequence

from oslo_config import cfg

from nova_priority import conf as our_conf
from nova_priority import cpus

OPTIONS = (
    ('compute', 'cpu_dedicated_set'),
    ('compute', 'cpu_shared_set'),
    ('compute', 'cpu_priority_mix_enable'),
    ('DEFAULT', 'vcpu_pin_set'),
    ('DEFAULT', 'reserved_host_cpus'),
    ('DEFAULT', 'ram_allocation_ratio'),
    ('libvirt', 'cpu_power_management'),
    ('libvirt', 'cpu_power_management_strategy'),
    ('priority', 'low_inventory'),
    ('priority', 'low_allocation_ratio'),
)


def from_text(values: Sequence[Optional[str]]) -> cfg.ConfigOpts:
    """Return a configuration that has these values for OPTIONS."""
    conf = our_conf.create()
    conf([], default_config_files=[], default_config_dirs=[])
    for (group, name), text in zip(OPTIONS, values):
        try:
            if text is not None:
                conf.set_override(
                    name, text, None if group == 'DEFAULT' else group
                )
        except ValueError as error:
            raise our_conf.InvalidConfig(
                f'Invalid [{group}] {name}: {error}'
            ) from error
    return conf


def differences(theirs: cfg.ConfigOpts, ours: cfg.ConfigOpts) -> List[str]:
    """Return a phrase for each option that differs."""
    found = []
    for group, name in OPTIONS:
        there, here = (_value(conf, group, name) for conf in (theirs, ours))
        if there != here:
            found.append(f'[{group}] {name} is {there}, not {here}')
    return found


def _value(conf: cfg.ConfigOpts, group: str, name: str) -> Any:
    value = (conf if group == 'DEFAULT' else conf[group])[name]
    if name.endswith('_set'):
        value = cpus.to_spec(cpus.parse(value or ''))
    return 'unset' if value in (None, '') else value
