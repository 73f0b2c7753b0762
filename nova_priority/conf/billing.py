"""The option that shows a hinted priority to its owner, and to billing."""

import re
from typing import Optional

from oslo_config import cfg

from nova_priority.conf import agent as agent_conf

OPTS = {
    'priority': [
        cfg.StrOpt(
            'metadata_key',
            help="""
The key of a server's metadata in which to show a priority that comes from a
hint or from ``nova-priority server set``. Unset, nothing is written.

Ceilometer passes on keys that begin with ``metering.``, such as
``metering.cpu_priority``. A tenant can change the key, which changes no
priority. Set this on the API nodes, and where you run ``server set``.
""",
        ),
    ]
}


def read_key(conf: cfg.ConfigOpts) -> Optional[str]:
    """:raises InvalidConfig: if Nova's API would not take the key."""
    # As a regex of the option, this would keep nova-compute from starting.
    key = agent_conf.get(conf, 'metadata_key')
    if key and not re.fullmatch(r'[a-zA-Z0-9_:. -]{1,255}', key):
        raise agent_conf.invalid(
            'metadata_key',
            f'{key!r} is not up to 255 letters, digits, spaces or _:.-',
        )
    return key
