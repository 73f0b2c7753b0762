"""How a priority reaches its owner, billing and quotas."""

import types

import fixtures

from tests import command
from tests.functional import base
from tests.functional import selling

KEY = 'metering.cpu_priority'


class MetadataKeyTest(base.CloudTestCase):
    def setUp(self):
        super().setUp()
        self.patch_return('nova_priority.manage.startup.start_nova', None)
        self.start_host()

    def metadata(self, server):
        return self.api.get_server(server)['metadata']

    def set_priority(self, server, option):
        result = command.run('server', 'set', server, option)
        self.assertEqual(0, result.code, result.err)

    def test_nothing_is_written_by_default(self):
        server = self.boot(hint='low')
        self.assertEqual({}, self.metadata(server))

    def test_key_follows_the_servers_own_priority(self):
        self.flags(group='priority', metadata_key=KEY)
        self.assertEqual({}, self.metadata(self.boot(base.LOW)))
        server = self.boot(hint=' Low', metadata={'a': 'b', KEY: 'high'})
        self.assertEqual({'a': 'b', KEY: 'low'}, self.metadata(server))

        self.set_priority(server, '--no-priority')
        self.assertEqual({'a': 'b'}, self.metadata(server))
        self.set_priority(server, '--priority=low')
        self.assertEqual({'a': 'b', KEY: 'low'}, self.metadata(server))

    def test_bad_key_is_logged_and_stops_no_server(self):
        self.flags(group='priority', metadata_key='cpu/priority')
        self.assertEqual({}, self.metadata(self.boot(hint='low')))
        self.assertIn('Invalid [priority] metadata', self.stdlog.logger.output)

    def test_key_is_never_read_back(self):
        self.flags(group='priority', metadata_key=KEY)
        server = self.boot(metadata={KEY: 'low'})
        self.assert_floats(server, None, '12-13')

    def test_repeating_server_set_labels_an_older_server(self):
        server = self.boot(hint='low')
        self.flags(group='priority', metadata_key=KEY)
        self.set_priority(server, '--priority=low')
        self.assertEqual({KEY: 'low'}, self.metadata(server))


class UnifiedLimitsTest(selling.SellingTestCase):
    """Keystone is the fixture of oslo.limit."""

    def setUp(self):
        super().setUp()
        if base.TRAIN:
            self.skipTest('Nova has unified limits from Yoga')
        from oslo_limit import fixture

        self.flags(driver='nova.quota.UnifiedLimitsDriver', group='quota')
        registered = {
            'servers': 10,
            'server_metadata_items': 128,
            'server_injected_files': 5,
            'class:VCPU': 2,
            'class:MEMORY_MB': 51200,
            'class:DISK_GB': 100,
            f'class:{selling.CLASS}': 0,
        }
        of_project = {self.api.project_id: {f'class:{selling.CLASS}': 12}}
        self.useFixture(fixture.LimitFixture(registered, of_project))
        # Later releases ask Keystone whether a limit of 0 is a registered one.
        keystone = self.useFixture(
            fixtures.MockPatch(
                'nova.limit.utils._identity_client', create=True
            )
        ).mock()
        keystone.registered_limits.return_value = [
            types.SimpleNamespace(resource_name=name) for name in registered
        ]

    def test_project_has_a_quota_of_lent_vcpus_beside_its_others(self):
        self.start_host('a', selling='fixed')
        self.boot_lent(8)
        body = self.request(flavorRef=self.lent_flavor(5))
        self.assert_refused(403, [selling.CLASS], self.api.post_server, body)
        self.boot_lent(4)
        self.boot()

        self.api.project_id = 'another'
        body = self.request(flavorRef=self.lent_flavor(1))
        self.assert_refused(403, [selling.CLASS], self.api.post_server, body)
