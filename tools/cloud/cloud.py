"""A whole private cloud: one controller and some compute hosts."""

import contextlib
import pathlib
import shlex
from typing import Callable, Iterator, Sequence

from tools.cloud import compute
from tools.cloud import controller
from tools.cloud import guest
from tools.cloud import sandbox


class Cloud:
    """A running cloud. ``running`` makes one."""

    def __init__(
        self, control: controller.Controller, hosts: Sequence[compute.Compute]
    ) -> None:
        self.controller = control
        self.api = control.api
        self.hosts = {host.name: host for host in hosts}
        #: What an OpenStack client in a sandbox needs to act as the admin.
        self.client_environment = {
            'OS_CLIENT_CONFIG_FILE': str(control.clouds_yaml),
            'OS_CLOUD': 'admin',
        }

    def openstack(self, *arguments: sandbox.Argument) -> str:
        """Run the ``openstack`` client, and return its output."""
        return self.controller.sandbox.run(
            'openstack', *arguments, env=self.client_environment
        ).stdout

    def guest(self, server_id: str) -> guest.Guest:
        """Return a server's domain, on the host where Nova says it is."""
        server = self.api.server(server_id)
        return guest.Guest(
            self.hosts[server['OS-EXT-SRV-ATTR:host']].libvirtd,
            server['OS-EXT-SRV-ATTR:instance_name'],
        )

    def logs(self) -> Iterator[tuple[str, sandbox.Process]]:
        """Yield a name for each service, and its process."""
        yield from self.controller.processes.items()
        for host in self.hosts.values():
            yield f'nova-compute@{host.name}', host.process
            yield f'libvirtd@{host.name}', host.libvirtd.process

    def write_entrance(self, hostname: str) -> pathlib.Path:
        """Write a script that runs a program on a host, as the admin."""
        host = self.hosts[hostname]
        variables = {
            **self.client_environment,
            **controller.NOVA_ENVIRONMENT,
            'PATH': sandbox.search_path(),
        }
        command = host.sandbox.command(
            'env', *(f'{name}={value}' for name, value in variables.items())
        )
        script = host.sandbox.directory / 'enter'
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        script.chmod(0o700)
        return script


@contextlib.contextmanager
def running(
    layouts: Sequence[compute.Layout],
    progress: Callable[[str], None] = lambda step: None,
    stock: bool = False,
) -> Iterator[Cloud]:
    """Run a cloud whose hosts are ``host1``, ``host2`` and so on.

    :param progress: told of each step as it begins.
    :param stock: whether nova-compute starts without our overrides.
    """
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(sandbox.Sandbox('controller'))
        control = controller.Controller(box)
        progress('Starting RabbitMQ, placement, Glance, Neutron and libvirtd')
        control.start_dependencies()
        hosts = []
        for number, layout in enumerate(layouts, start=1):
            host_box = stack.enter_context(
                sandbox.Sandbox(f'host{number}', network_of=box)
            )
            host = compute.Compute(host_box, layout, control.common_config)
            host.libvirtd.start()
            hosts.append(host)

        progress("Creating Nova's databases")
        control.create_nova_databases()
        control.wait_for_dependencies()

        progress('Starting nova-api, -conductor, -scheduler and -compute')
        control.start_nova()
        for host in hosts:
            host.start_nova(stock)
        control.wait_for_nova()
        for host in hosts:
            host.wait_for_nova(control.api)
        control.manage('cell_v2', 'discover_hosts')
        yield Cloud(control, hosts)
