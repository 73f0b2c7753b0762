"""The controller and the compute host, in a network of their own."""

import concurrent.futures
import contextlib
import json
import pathlib
import shutil
from typing import Iterator, NamedTuple

from tools.cloud import controller
from tools.cloud import sandbox
from tools.debian_host import system
from tools.nested import image as nested_image
from tools.nested import vm

#: Tells the tests the rig's folder.
VARIABLE = 'NOVA_PRIORITY_DEBIAN_HOST'
DIST = sandbox.REPOSITORY / 'dist'

_DESCRIPTION = 'rig.json'
# Where the VM finds our loopback.
_CONTROLLER = '10.0.2.2'
# An emulated host may stand still for longer than RabbitMQ would wait.
_COMPUTE_SETTINGS = """
[DEFAULT]
my_ip = 10.0.2.15

[libvirt]
cpu_mode = none

[spice]
enabled = false

[oslo_messaging_rabbit]
heartbeat_timeout_threshold = 0
"""
_CONTROLLER_SETTINGS = """
[filter_scheduler]
enabled_filters = ComputeFilter,NUMATopologyFilter
"""
_WRITE_GUEST = (
    'import sys; from tools.cloud import guest; '
    'open(sys.argv[1], "wb").write(guest.image(busy=False))'
)
#: The name in Glance of a guest that rests until it gets the key W.
IMAGE = 'tiny'


class Rig(NamedTuple):
    """What another process needs in order to use a running rig."""

    #: The folder of the nested VM.
    machine: str
    #: The start of a command that runs in the rig's network.
    network: list[str]
    #: The same for one that runs on the controller, as the admin.
    controller: list[str]
    #: The compute host's nova.conf, before it has anything of ours.
    stock_config: str

    @classmethod
    def load(cls, folder: pathlib.Path) -> 'Rig':
        return cls(**json.loads((folder / _DESCRIPTION).read_text()))


def package(name: str) -> pathlib.Path:
    """Return one of the files that 'make deb' has built."""
    found = list(DIST.glob(f'{name}_*.deb'))
    if len(found) != 1:
        raise SystemExit(
            f'{DIST} has {len(found)} packages of {name}. Empty it, and run '
            "'make deb'."
        )
    return found[0]


@contextlib.contextmanager
def running(image: nested_image.Image) -> Iterator[pathlib.Path]:
    """Start both, and yield the folder for ``Rig.load``."""
    deb = package('python3-nova-priority')
    layer = system.ensure_layer(image)
    print('Starting the controller and the compute host.', flush=True)
    box = system.System('controller')
    with box, concurrent.futures.ThreadPoolExecutor() as pool:
        box.enter(layer, image.tree)
        box.run('dpkg', '--install', shutil.copy(deb, box.directory))
        control = pool.submit(_start_controller, box)
        with box.network(), vm.boot(image, vm.Host(isolated=False)) as machine:
            # It can reach no mirror, and apt would be slow to read these.
            machine.run('rm -f /var/lib/apt/lists/*_*', check=True)
            description = _describe(control.result(), machine)._asdict()
            (box.directory / _DESCRIPTION).write_text(json.dumps(description))
            yield box.directory


def _start_controller(box: system.System) -> controller.Controller:
    control = controller.Controller(box)
    with control.config_files[-1].open('a') as config:
        config.write(_CONTROLLER_SETTINGS)
    # Where nova-priority and nova-manage look when they are given no file.
    box.run(
        *('sh', '-ec', 'cat "$@" >/etc/nova/nova.conf', 'sh'),
        *control.config_files,
    )
    # The package's programs ignore PYTHONPATH, but need the database plug-in.
    box.run(
        *('tee', '/usr/lib/python3/dist-packages/cloud_plugins.pth'),
        input=controller.NOVA_ENVIRONMENT['PYTHONPATH'],
    )
    control.start_dependencies()
    control.create_nova_databases()
    control.wait_for_dependencies()
    control.start_nova()
    control.wait_for_nova()
    disk = box.directory / 'guest.img'
    # Only Debian's Python has the libvirt module that tools.cloud imports.
    box.run(
        *('python3', '-B', '-c', _WRITE_GUEST, disk),
        env={'PYTHONPATH': str(sandbox.REPOSITORY)},
    )
    control.api.create_image(IMAGE, disk.read_bytes())
    return control


def _describe(control: controller.Controller, machine: vm.Machine) -> Rig:
    box = control.sandbox
    debian = machine.run('cat /etc/nova/nova.conf', check=True).stdout
    cloud = control.common_config.read_text().replace('127.0.0.1', _CONTROLLER)
    return Rig(
        machine=str(machine.folder),
        network=['nsenter', f'--net={box._network_namespace}'],
        controller=box.command(
            'env',
            f'OS_CLIENT_CONFIG_FILE={control.clouds_yaml}',
            'OS_CLOUD=admin',
        ),
        stock_config=debian + cloud + _COMPUTE_SETTINGS,
    )
