"""One test base for every release, whose own helpers all differ."""

import sys
import time
import uuid

import fixtures
from nova import context
from nova import objects
from nova import policy
from nova.compute import api as compute_api
import nova.conf
from nova.tests import fixtures as nova_fixtures
from nova.tests.functional.api import client
from nova.tests.functional.libvirt import base
from nova.virt import hardware
from nova.virt.libvirt import driver
from nova.virt.libvirt import migration
from oslo_policy import policy as oslo_policy

from nova_priority import cpus
from tests.functional import hypervisor
from tests.functional import shortcuts

CONF = nova.conf.CONF

TRAIN = not hasattr(base.ServersTestBase, 'start_compute')

HIGH_PARTITION = '/high_prio_machine'
LOW_PARTITION = '/low_prio_machine'

DEDICATED = {'hw:cpu_policy': 'dedicated'}
HIGH = {'hw:cpu_priority': 'high', **DEDICATED}
LOW = {'hw:cpu_priority': 'low'}
LOW_NUMA = {'hw:numa_nodes': '1', **LOW}

IMAGE = '155d900f-4e14-4e4c-a73d-069cbf4541e6'
NO_HINT = object()


def _calling_driver():
    frame = sys._getframe()
    while frame:
        if isinstance(frame.f_locals.get('self'), driver.LibvirtDriver):
            return frame.f_locals['self']
        frame = frame.f_back
    return None


class CloudTestCase(base.ServersTestBase):
    """A cloud with no compute hosts yet. ``self.api`` is an administrator."""

    ADMIN_API = True
    ADDITIONAL_FILTERS = ['NUMATopologyFilter']
    api_major_version = 'v2.1'
    microversion = '2.79'  # the last of Train

    def setUp(self):
        self.useFixture(shortcuts.Shortcuts())
        super().setUp()
        self.context = context.get_admin_context()
        self.hypervisor = self.useFixture(
            hypervisor.HypervisorFixture(self.connection)
        )
        self.flags(
            instances_path=self.useFixture(fixtures.TempDir()).path,
            shutdown_timeout=0,
        )
        if TRAIN:
            self.glance = self.fake_image_service
            self.cinder = self.useFixture(nova_fixtures.CinderFixture(self))
            # Its own fixtures do not cover these steps of a live migration.
            libvirt_driver = 'nova.virt.libvirt.driver.LibvirtDriver'
            self.patch_return(
                f'{libvirt_driver}._is_shared_block_storage', True
            )
            self.patch_return(f'{libvirt_driver}.get_volume_connector', {})
            self.stub_out(
                'nova.virt.libvirt.migration._update_serial_xml',
                lambda xml, migrate_data: xml,
            )
        self.isolated = self.patch_return(
            'nova_priority.host.topology.isolated_cpus', frozenset()
        )
        # The newest Nova puts this in its stats, where it changes each second.
        self.patch_return(
            'nova.virt.libvirt.driver.LibvirtDriver.get_host_uptime', 'up'
        )
        self._settings = {}
        self._stock_drivers = set()
        self._separate_the_hosts()

    def patch_return(self, target, value):
        return self.useFixture(
            fixtures.MockPatch(target, return_value=value)
        ).mock

    def _separate_the_hosts(self):
        """Give each driver its own settings, although all share one CONF."""

        def per_host(name, option):
            original = getattr(hardware, name)

            def get():
                settings = self._settings.get(_calling_driver())
                if settings and settings[option]:
                    return hardware.parse_cpu_spec(settings[option])
                return original()

            self.stub_out(f'nova.virt.hardware.{name}', get)

        per_host('get_cpu_shared_set', 'cpu_shared_set')
        per_host('get_cpu_dedicated_set', 'cpu_dedicated_set')
        ours = migration.get_updated_guest_xml

        def get_updated_guest_xml(*args, **kwargs):
            stock = _calling_driver() in self._stock_drivers
            return (ours.__wrapped__ if stock else ours)(*args, **kwargs)

        self.stub_out(
            'nova.virt.libvirt.migration.get_updated_guest_xml',
            get_updated_guest_xml,
        )

    def start_host(
        self,
        name='a',
        dedicated='0-11',
        shared='12-13',
        mix=True,
        nodes=1,
        selling=None,
        threads=1,
        **where,
    ):
        """Start a compute service on a host with 14 CPUs and 16 GiB.

        :param nodes: 1, or 2 for the nodes 0-6 and 7-13.
        :param selling: the value of ``low_inventory``, which sells at ratio 2.
        :param threads: 2 for the cores 0-1, 2-3 and so on.
        :param where: may give a ``cell_name``.
        """
        info = hypervisor.fakelibvirt.HostInfo(
            cpu_nodes=nodes,
            cpu_sockets=1,
            cpu_cores=14 // nodes // threads,
            cpu_threads=threads,
            kB_mem=16 * 1024 * 1024,
        )
        for cell in info.numa_topology.cells:
            cell.mempages = hypervisor.fakelibvirt.create_mempages(
                [(4, cell.memory // 8), (2048, cell.memory // 4096)]
            )
        settings = self._configure(dedicated, shared, mix, selling)
        if TRAIN:
            self._start_on_train(
                name, self._get_connection(info, hostname=name)
            )
        else:
            self.start_compute(name, info, **where)
        self._settings[self.computes[name].driver] = settings

    def restart_host(
        self,
        name='a',
        dedicated='0-11',
        shared='12-13',
        mix=True,
        selling=None,
    ):
        """Restart a compute service, with new settings, under its guests."""
        settings = self._configure(dedicated, shared, mix, selling)
        if TRAIN:
            self.computes[name].stop()
            self._start_on_train(name, self.connection(name))
        else:
            self.restart_compute_service(name)
        self._settings[self.computes[name].driver] = settings

    def _configure(self, dedicated, shared, mix, selling):
        settings = {'cpu_dedicated_set': dedicated, 'cpu_shared_set': shared}
        self.flags(group='compute', **settings)
        if mix is not None:  # stock Nova lacks the option
            self.flags(group='compute', cpu_priority_mix_enable=mix)
            CONF.clear_override('low_inventory', 'priority')
        if selling:
            self.flags(
                group='priority', low_inventory=selling, low_allocation_ratio=2
            )
        return settings

    def _start_on_train(self, name, connection):
        self.mock_conn.return_value = connection
        self.computes[name] = self.start_service('compute', host=name)
        self.computes[name].driver._host.get_connection = lambda: connection

    def make_host_stock(self, name):
        """Have one compute service run Nova's own functions from now on."""
        compute = self.computes[name]
        for method in ('_get_guest_config', 'get_available_resource'):
            stock = getattr(driver.LibvirtDriver, method).__wrapped__
            setattr(compute.driver, method, stock.__get__(compute.driver))
        compute.driver._priority_seller = None
        self._stock_drivers.add(compute.driver)
        self.update_resources(name)

    def update_resources(self, name):
        """Run a compute service's periodic report."""
        self.computes[name].manager.update_available_resource(self.context)

    def stock_api(self):
        """Return a context in which the API runs Nova's own functions."""
        api = compute_api.API
        return fixtures.MockPatchMultiple(
            api,
            _provision_instances=api._provision_instances.__wrapped__,
            resize=api.resize.__wrapped__,
        )

    def set_rules(self, rules):
        policy.set_rules(oslo_policy.Rules.from_dict(rules), overwrite=False)

    def connection(self, host):
        return self.computes[host].driver._host.get_connection()

    def node(self, host):
        nodes = objects.ComputeNodeList.get_all_by_host(self.context, host)
        return nodes[0]

    @property
    def placement_client(self):
        return self.placement_api if TRAIN else self.placement

    def ask_placement(self, url):
        return self.placement_client.get(url, version='1.30').body

    def providers(self):
        """Return the UUID of each resource provider, by name."""
        found = self.ask_placement('/resource_providers')
        return {p['name']: p['uuid'] for p in found['resource_providers']}

    def inventory(self, name):
        url = f'/resource_providers/{self.providers()[name]}/inventories'
        return self.ask_placement(url)['inventories']

    def make_flavor(self, extra_specs=None, vcpus=2, ram=512):
        name = uuid.uuid4().hex
        flavor = {'id': name, 'name': name, 'vcpus': vcpus, 'ram': ram}
        self.api.post_flavor({'flavor': {'disk': 1, **flavor}})
        if extra_specs:
            self.api.post_extra_spec(name, {'extra_specs': extra_specs})
        return name

    def make_image(self, **properties):
        image = self.glance.show(None, IMAGE)
        image.update(id=str(uuid.uuid4()), properties=properties)
        return self.glance.create(None, image)['id']

    def request(self, extra_specs=None, hint=NO_HINT, **fields):
        """Return the body of a request to create a server."""
        server = {'name': 'vm', 'imageRef': IMAGE, 'networks': 'none'}
        if 'flavorRef' not in fields:
            server['flavorRef'] = self.make_flavor(extra_specs)
        body = {'server': {**server, **fields}}
        if hint is not NO_HINT:
            body['os:scheduler_hints'] = {'priority': hint}
        return body

    def boot(self, extra_specs=None, hint=NO_HINT, status='ACTIVE', **fields):
        """Create a server, wait for it and return its id."""
        body = self.request(extra_specs, hint, **fields)
        server = self.api.post_server(body)['id']
        self.wait_for(server, status)
        return server

    def assert_no_host(self, *args, **fields):
        server = self.boot(*args, status='ERROR', **fields)
        fault = self.api.get_server(server)['fault']['message']
        self.assertIn('No valid host', fault)

    def act(self, server, action, body=None, status='ACTIVE'):
        self.api.post_server_action(server, {action: body})
        self.wait_for(server, status)

    def resize(self, server, extra_specs):
        flavor = self.make_flavor(extra_specs)
        self.act(server, 'resize', {'flavorRef': flavor}, 'VERIFY_RESIZE')

    def hard_reboot(self, server):
        self.act(server, 'reboot', {'type': 'HARD'})

    def live_migrate(self, server, host):
        """Migrate a server, and check that both XMLs went out alike."""
        self.try_live_migration(server, host, ('completed',))
        self.wait_for(server, 'ACTIVE')
        sent = self.hypervisor.migrations[-1]
        self.assertEqual(sent['destination_xml'], sent['persistent_xml'])

    def roll_back_live_migration(self, server, host):
        """Try a migration that fails on the source, and wait for its end."""
        manager = self.computes[self.host_of(server)].manager
        migrate, ended = manager._do_live_migration, []

        def watched(*args, **kwargs):
            try:
                migrate(*args, **kwargs)
            finally:
                ended.append(True)

        with fixtures.MockPatchObject(manager, '_do_live_migration', watched):
            self.try_live_migration(server, host, ('failed', 'error'))
            self.wait_until(lambda: ended, lambda: 'the rollback')
        # Stock Nova 34 rolls back, and then marks the running server as ERROR.
        if self.api.get_server(server)['status'] == 'ERROR':
            self.act(server, 'os-resetState', {'state': 'active'})
        self.wait_for(server, 'ACTIVE')

    def try_live_migration(self, server, host, outcome):
        body = {'host': host, 'block_migration': 'auto'}
        self.api.post_server_action(server, {'os-migrateLive': body})

        def latest():
            found = self.api.api_get(f'/os-migrations?instance_uuid={server}')
            return max(found.body['migrations'], key=lambda row: row['id'])

        self.wait_until(lambda: latest()['status'] in outcome, latest)

    def delete(self, server):
        self.api.delete_server(server)
        self.wait_until(
            lambda: (
                server not in {row['id'] for row in self.api.get_servers()}
            ),
            self.api.get_servers,
        )

    def wait_for(self, server, status):
        def arrived():
            found = self.api.get_server(server)
            if found['status'] == 'ERROR' != status:
                self.fail(found.get('fault'))
            if status == 'ERROR':
                self.assertNotEqual('ACTIVE', found['status'])
            return (
                found['status'] == status
                and not found['OS-EXT-STS:task_state']
            )

        self.wait_until(arrived, lambda: self.api.get_server(server))

    def wait_until(self, condition, describe):
        deadline = time.monotonic() + 90
        while True:
            shortcuts.let_nova_work()
            if condition():
                return
            if time.monotonic() > deadline:
                self.fail(f'Timed out: {describe()}')

    def host_of(self, server):
        return self.api.get_server(server)['OS-EXT-SRV-ATTR:host']

    def instance(self, server):
        return objects.Instance.get_by_uuid(self.context, server)

    def guest(self, server):
        connection = self.connection(self.host_of(server))
        return hypervisor.Guest(connection.lookupByUUIDString(server).xml)

    def assert_floats(self, server, partition, spec):
        """Assert that all of a server's threads float over some CPUs."""
        guest = self.guest(server)
        self.assertEqual(
            (partition, {spec}, {spec}),
            (guest.partition, set(guest.vcpus), guest.threads),
            guest.xml,
        )
        self.assertEqual(cpus.parse(spec), guest.all_cpus)

    def assert_pinned(self, server, partition, within):
        """Assert that a server is pinned one to one inside some CPUs."""
        guest = self.guest(server)
        self.assertEqual(partition, guest.partition, guest.xml)
        pins = {int(spec) for spec in guest.vcpus}
        self.assertEqual(len(guest.vcpus), len(pins))
        self.assertLessEqual(pins, cpus.parse(within))

    def assert_refused(self, status, words, call, *args):
        error = self.assertRaises(client.OpenStackApiException, call, *args)
        self.assertEqual(status, error.response.status_code, str(error))
        for word in words:
            self.assertIn(word, error.response.text)
