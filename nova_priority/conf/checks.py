"""The options of Nova that only ``nova-priority check`` reads."""

from oslo_config import cfg

# Their defaults differ between releases, so None means Nova's default.
NOVA_OPTS = {
    'DEFAULT': [
        cfg.FloatOpt('ram_allocation_ratio'),
        cfg.IntOpt('reserved_host_cpus', default=0, min=0),
    ],
    'api_database': [cfg.StrOpt('connection', secret=True)],
    'libvirt': [cfg.StrOpt('virt_type', default='kvm')],
    'filter_scheduler': [
        cfg.ListOpt(
            'enabled_filters',
            deprecated_name='scheduler_default_filters',
            deprecated_group='DEFAULT',
        )
    ],
    'workarounds': [cfg.BoolOpt('disable_fallback_pcpu_query', default=False)],
}
