"""One cloud for all the tests of a run, started by the first that needs it.

``host1`` mixes, and sells its lent CPU. ``host2`` does neither, and has the
two CPUs the other way round.
"""

import atexit
import contextlib
import functools
import uuid

from testtools import content

from nova_priority import cpus
from tests.e2e import base
from tools.cloud import cloud
from tools.cloud import compute
from tools.cloud import controller
from tools.cloud import guest
from tools.cloud import machine

DEDICATED = {'hw:cpu_policy': 'dedicated'}
HIGH = {'hw:cpu_priority': 'high', **DEDICATED}
LOW = {'hw:cpu_priority': 'low'}


@functools.lru_cache(maxsize=None)
def _start():
    """Return the cloud and its image, or the error that prevented them."""
    first, second = machine.two_cpus()
    layouts = [
        compute.Layout(
            dedicated=first, shared=second, mix=True, selling='fixed'
        ),
        compute.Layout(dedicated=second, shared=first, mix=False),
    ]
    lifetime = contextlib.ExitStack()
    atexit.register(lifetime.close)
    try:
        stack = lifetime.enter_context(cloud.running(layouts))
        return stack, stack.api.create_image('tiny', guest.image(busy=False))
    except Exception as error:
        # Each further attempt would take minutes to fail in the same way.
        return error


class TestCase(base.TestCase):
    """Has ``cloud``, ``api``, ``image``, ``host1`` and ``host2``.

    A test's servers are deleted after it. Each host has room for one server
    with a dedicated CPU.
    """

    PROGRAMS = controller.PROGRAMS

    def setUp(self):
        super().setUp()
        started = _start()
        if isinstance(started, Exception):
            raise started
        self.cloud, self.image = started
        self.api = self.cloud.api
        self.host1, self.host2 = self.cloud.hosts.values()
        self.addOnException(self._attach_logs)
        self.addCleanup(self.api.delete_servers)

    def _attach_logs(self, exc_info):
        for name, process in self.cloud.logs():
            self.addDetail(name, content.text_content(process.tail(25)))

    def flavor(self, extra_specs=None, vcpus=1):
        name = uuid.uuid4().hex
        return self.api.create_flavor(name, extra_specs or {}, vcpus)

    def boot(self, extra_specs=None, hint=None, host='host1', name='vm'):
        """Boot a server whose guest rests, and return its id."""
        server = self.api.create_server(
            name,
            self.flavor(extra_specs),
            self.image,
            hints={'priority': hint} if hint else None,
            host=host,
        )
        self.api.wait_for_server(server)
        return server

    def assert_placed(self, server, partition, allowed):
        """Assert a server's partition and CPUs, in libvirt and the kernel."""
        vm = self.cloud.guest(server)
        for persistent in (False, True):
            root = vm.xml(persistent)
            which = 'persistent XML' if persistent else 'live XML'
            self.assertEqual(
                partition,
                root.findtext('resource/partition', '/machine'),
                which,
            )
            cpusets = root.xpath('vcpu/@cpuset | cputune/*/@cpuset')
            self.assertEqual(
                {frozenset(allowed)}, set(map(cpus.parse, cpusets)), which
            )
        for controller_name in ('cpu', 'cpuset'):
            parent = vm.cgroup(controller_name).parent
            self.assertEqual(partition, f'/{parent.stem}')
        vcpus = int(root.findtext('vcpu'))
        self.assertEqual([allowed] * vcpus, vm.vcpu_affinity())
        self.assertEqual(allowed, vm.emulator_affinity())
