"""A compute host: nova-compute, libvirtd and our hook in one sandbox."""

import pathlib
from typing import NamedTuple

from tools.cloud import api
from tools.cloud import controller
from tools.cloud import libvirtd
from tools.cloud import sandbox
from tools.cloud import templates

_STATE_PATH = '/run/nova'


class Layout(NamedTuple):
    """A host's one dedicated and one shared CPU, and whether it mixes."""

    dedicated: int
    shared: int
    mix: bool
    #: The value of ``low_inventory``. The ratio is 2.
    selling: str = 'off'


class Compute:
    def __init__(
        self, box: sandbox.Sandbox, layout: Layout, common_config: pathlib.Path
    ) -> None:
        self.sandbox = box
        self.name = box.hostname
        self._common_config = common_config
        # A live migration needs the same path to the disks on both hosts.
        (box.directory / 'nova/instances').mkdir(parents=True)
        box.path(_STATE_PATH).mkdir()
        box.bind(box.directory / 'nova', _STATE_PATH)
        # os-brick writes /etc/nvme/hostnqn during a live migration.
        box.copy_on_write('/etc')
        # Where nova-priority's commands look when given no file.
        box.run('mkdir', '-p', '/etc/nova')
        box.run('mount', '-t', 'tmpfs', 'tmpfs', '/etc/nova')
        self._configure(layout)
        self.libvirtd = libvirtd.Libvirtd(box)
        self.libvirtd.install_hook(self.config_files)

    def _configure(self, layout: Layout) -> None:
        self.layout = layout
        own_config = templates.render(
            'nova-compute.conf',
            self.sandbox.directory,
            hostname=self.name,
            address=self.sandbox.address,
            state_path=_STATE_PATH,
            **layout._asdict(),
        )
        self.config_files = [self._common_config, own_config]
        self.sandbox.path('/etc/nova/nova.conf').write_text(
            '\n'.join(path.read_text() for path in self.config_files)
        )

    def start_nova(self, stock: bool = False) -> None:
        """:param stock: whether to run Nova without our overrides."""
        self.process = self.sandbox.spawn(
            'nova-compute',
            'nova-compute',
            *controller.config_arguments(self.config_files),
            env={'NOVA_PRIORITY_AUTOLOAD': '0'} if stock else None,
        )

    def restart_nova(
        self, client: api.Client, layout: Layout, stock: bool = False
    ) -> None:
        """Restart nova-compute, and wait until it has reported the host."""

        def heartbeat() -> object:
            path = f'/os-services?binary=nova-compute&host={self.name}'
            return client.compute('GET', path)['services'][0]['updated_at']

        self.process.stop()
        before = heartbeat()
        self._configure(layout)
        self.start_nova(stock)
        self.process.wait_until(lambda: heartbeat() != before, 'a heartbeat')

    def wait_for_nova(self, client: api.Client) -> None:
        """Wait until the scheduler can find the host."""
        url = (
            f'{api.PLACEMENT}/resource_providers?name={self.name}'
            '&resources=VCPU:1,PCPU:1&required=COMPUTE_IMAGE_TYPE_RAW'
        )
        self.process.wait_until(
            lambda: client.request('GET', url)['resource_providers'],
            f'the inventory of {self.name}',
        )
