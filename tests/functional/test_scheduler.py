import nova.conf

from tests.functional import base

CONF = nova.conf.CONF


class SchedulerTestCase(base.CloudTestCase):
    FILTERS = []
    WEIGHERS = []

    def _setup_scheduler_service(self):
        current = CONF.filter_scheduler
        self.flags(
            group='filter_scheduler',
            available_filters=[
                *current.available_filters,
                'nova_priority.scheduler.filters.PriorityFilter',
            ],
            enabled_filters=current.enabled_filters + self.FILTERS,
            weight_classes=current.weight_classes + self.WEIGHERS,
        )
        return super()._setup_scheduler_service()

    def fill_half(self, host):
        self.flags(ram=-1, group='quota')
        ram = self.node(host).memory_mb // 2
        self.boot(flavorRef=self.make_flavor(None, 1, ram), host=host)


class FilterTest(SchedulerTestCase):
    FILTERS = ['PriorityFilter']

    def test_priority_servers_stay_off_stock_hosts(self):
        self.start_host('a')
        self.make_host_stock('a')
        self.assert_no_host(None, 'low')
        self.assert_no_host(base.HIGH)
        self.assertEqual('a', self.host_of(self.boot()))

        self.start_host('b', mix=False)
        self.fill_half('b')
        self.assertEqual('b', self.host_of(self.boot(hint='low')))

    def test_high_servers_need_unsold_memory(self):
        self.flags(ram_allocation_ratio=2.0)
        self.start_host('a')
        high = self.boot(base.HIGH)
        for _ in range(2):
            self.fill_half('a')
        self.assert_no_host(base.DEDICATED, 'high')
        self.boot(base.DEDICATED)
        self.boot(hint='low')
        # A rebuild takes no more memory.
        self.act(high, 'rebuild', {'imageRef': self.make_image()})


class WeigherTest(SchedulerTestCase):
    WEIGHERS = ['nova_priority.scheduler.weights.PriorityWeigher']

    def test_low_servers_prefer_a_mixing_host(self):
        self.start_host('a', mix=False)
        self.start_host('b')
        self.fill_half('b')
        self.assertEqual('a', self.host_of(self.boot()))
        self.assertEqual('b', self.host_of(self.boot(hint='low')))

    def test_high_servers_prefer_unsold_memory(self):
        self.flags(ram_allocation_ratio=2.0)
        # Nova's own weighers now pack the fullest host.
        self.flags(ram_weight_multiplier=-5.0, group='filter_scheduler')
        self.start_host('a')
        self.start_host('b')
        for _ in range(2):
            self.fill_half('a')
        self.assertEqual('a', self.host_of(self.boot(base.DEDICATED)))
        self.assertEqual('b', self.host_of(self.boot(base.DEDICATED, 'high')))


class StockFiltersTest(SchedulerTestCase):
    FILTERS = ['AggregateInstanceExtraSpecsFilter', 'PriorityFilter']

    def test_aggregates(self):
        self.start_host('a')
        self.start_host('b')
        self.fill_half('b')
        aggregate = self.api.post_aggregate({'aggregate': {'name': 'ssd'}})
        self.api.add_host_to_aggregate(aggregate['id'], 'b')
        self.api.api_post(
            f'/os-aggregates/{aggregate["id"]}/action',
            {'set_metadata': {'metadata': {'ssd': 'true'}}},
        )
        ssd = {'aggregate_instance_extra_specs:ssd': 'true'}
        for extra_specs in base.HIGH, base.LOW:
            server = self.boot({**ssd, **extra_specs})
            self.assertEqual('b', self.host_of(server))

    def test_compute_capabilities(self):
        self.start_host('a')
        key = 'capabilities:cpu_info:vendor'
        server = self.boot({key: 'Intel', **base.LOW})
        self.assert_floats(server, base.LOW_PARTITION, '0-13')
        self.boot({key: 'Intel', **base.HIGH})
        self.boot({key: 'AMD', **base.HIGH}, status='ERROR')
