"""Make Nova's objects usable in this process."""

import importlib.util
from typing import Sequence

from oslo_config import cfg

from nova_priority import conf

_DATABASES = ('api_database', 'database')


class NotAController(Exception):
    """Nova is not installed here, or its databases are not configured."""


def start_nova(config_args: Sequence[str]) -> None:
    """Read Nova's configuration, before the rest of ``manage`` is imported."""
    if importlib.util.find_spec('nova') is None:
        raise NotAController(
            'Nova is not installed beside this command. Run it where you run '
            'nova-manage.'
        )
    from nova import config
    from nova import objects

    # By default oslo.db waits 100 s for each database that is down.
    for group in _DATABASES:
        config.CONF.set_override('max_retries', 0, group)
    try:
        config.parse_args(['nova-manage', *config_args])
    except (cfg.Error, OSError, UnicodeError) as error:
        raise conf.InvalidConfig(
            f'Cannot read the configuration: {conf.cause(error)}'
        ) from None
    for group in _DATABASES:
        if not config.CONF[group].connection:
            raise NotAController(
                f'[{group}] connection is not set. Run this command where you '
                "run nova-manage, or give it nova-api's --config-file."
            )
    objects.register_all()
