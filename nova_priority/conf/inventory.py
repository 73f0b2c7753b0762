"""The options for selling lent CPUs."""

from typing import NamedTuple

from oslo_config import cfg

from nova_priority.conf import agent as agent_conf

OFF = 'off'
FIXED = 'fixed'
FORECAST = 'forecast'

RATIO = 1.0
RATIO_RANGE = 0.01, 1000

OPTS = {
    'priority': [
        cfg.StrOpt(
            'low_inventory',
            choices=[
                (OFF, 'Sell no more. Servers that were sold stay.'),
                (FIXED, 'Sell all of the lent CPUs.'),
                (
                    FORECAST,
                    'Sell the lent CPUs that the agent expects to be idle for '
                    'the next 24 hours.',
                ),
            ],
            ignore_case=True,
            default=OFF,
            help="""
Whether a host that mixes sells its lent CPUs through Placement.

They appear as the resource class ``CUSTOM_LOW_PRIORITY_VCPU``, which a low
flavor can ask for in place of ``VCPU``. Restart nova-compute after a change.
""",
        ),
        cfg.FloatOpt(
            'low_allocation_ratio',
            default=RATIO,
            min=RATIO_RANGE[0],
            max=RATIO_RANGE[1],
            help="""
How many low vCPUs to sell for each CPU that ``low_inventory`` offers.
""",
        ),
    ]
}


class Options(NamedTuple):
    mode: str
    ratio: float


def read(conf: cfg.ConfigOpts) -> Options:
    """:raises InvalidConfig: naming the option that has a bad value."""
    return Options(
        agent_conf.get(conf, 'low_inventory').lower(),
        agent_conf.get(conf, 'low_allocation_ratio'),
    )
