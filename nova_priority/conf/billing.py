"""The option that shows a hinted priority to its owner, and to billing."""

from oslo_config import cfg

OPTS = {
    'priority': [
        cfg.StrOpt(
            'metadata_key',
            # Nova's API takes no other keys, so none other could be changed.
            regex=r'^[a-zA-Z0-9_:. -]{0,255}$',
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
