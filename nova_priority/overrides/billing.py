"""Show a server's own priority in its metadata, if the operator asks for it.

The tenant can write the key too, so nothing ever reads it back.
"""

from typing import MutableMapping, Optional

import nova.conf
from oslo_log import log as logging

from nova_priority import conf as our_conf
from nova_priority.conf import billing as billing_conf

CONF = nova.conf.CONF
CONF.register_opts(billing_conf.OPTS['priority'], group='priority')
LOG = logging.getLogger(__name__)


def show(metadata: MutableMapping[str, str], name: Optional[str]) -> None:
    """Write the priority, or remove it if the name is None."""
    try:
        key = billing_conf.read_key(CONF)
    except our_conf.InvalidConfig as error:
        # A mistake in a label must not keep a server from starting.
        LOG.error("The priority is left out of a server's metadata. %s", error)
        return
    if key and name:
        metadata[key] = name
    elif key:
        metadata.pop(key, None)
