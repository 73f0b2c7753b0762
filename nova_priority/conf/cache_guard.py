"""The options of the cache guard on a host without resctrl."""

from oslo_config import cfg

OPTS = {
    'priority': [
        cfg.FloatOpt(
            'cache_guard_cpus',
            default=0.01,
            min=0.002,
            max=10000,
            help="""
The CPUs that all low VMs that flood the caches may use together while high VMs
are active, on a host without resctrl. Each vCPU keeps at least 0.002.

A capped VM still runs at full speed for moments, so the high VMs' slowest
requests recover only under a very small cap.
""",
        ),
        cfg.BoolOpt(
            'cache_guard_caps_all',
            default=False,
            help="""
Cap all low VMs while high VMs are active, on a host without resctrl, and look
for no offender. Set this where the search misses VMs that slow the high ones.
No VM is evicted for such a cap.
""",
        ),
        cfg.IntOpt(
            'cache_guard_traffic',
            default=1000,
            min=1,
            max=1000000,
            help="""
The MB/s of cache misses from which a low VM counts as flooding the caches, on
a host that has hardware counters but no resctrl. A miss counts as 64 bytes.
""",
        ),
    ]
}
