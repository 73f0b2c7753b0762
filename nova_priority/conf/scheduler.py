"""The option of the opt-in weigher."""

from oslo_config import cfg

OPTS = {
    'priority': [
        cfg.FloatOpt(
            'weight_multiplier',
            default=10.0,
            help="""
How much ``PriorityWeigher`` counts in the scheduler.

It prefers hosts whose memory is not oversold for high VMs, hosts that mix for
low VMs, and those with the most left to sell for VMs on lent CPUs. Most of
Nova's weighers count 1.0 each by default. So this default outvotes them, soft
affinity and soft anti-affinity too. The aggregate property
``priority_weight_multiplier`` overrides it.
""",
        ),
    ]
}
