"""The demo on real Nova, libvirt and QEMU."""

import contextlib
import shlex
import signal
import time

from nova_priority import inventory
from tools.cloud import api
from tools.cloud import cloud
from tools.cloud import compute
from tools.cloud import guest
from tools.cloud import machine
from tools.demo import measurement
from tools.demo import scenario

_HOST = 'host1'
_HOW_TO_PLAY = """
The cloud stays up until you press Ctrl-C. In another terminal, as root:

  {enter} openstack server list
  {enter} openstack server create --wait \\
      --image tiny --flavor plain --nic none --hint priority=low mine
  {enter} virsh list
  {enter} bash

The guests are resting. "virsh send-key DOMAIN KEY_W" sets one to work, and
KEY_R rests it. The logs and configuration files are in
{controller} and {host}."""


def run(keep: bool) -> None:
    started = time.monotonic()

    def progress(step: str) -> None:
        print(f'[{time.monotonic() - started:3.0f} s] {step}', flush=True)

    dedicated, shared = machine.two_cpus()
    layout = compute.Layout(dedicated, shared, mix=True, selling='fixed')
    with cloud.running([layout], progress, stock=True) as stack:

        def openstack(command: str) -> None:
            progress(f'openstack {command}')
            stack.openstack(*shlex.split(command))

        disk = stack.controller.sandbox.directory / 'tiny.img'
        disk.write_bytes(guest.image(busy=False))
        openstack(f'image create --file {shlex.quote(str(disk))} tiny')
        for name, extra_specs in scenario.FLAVORS.items():
            openstack(_create_flavor(name, extra_specs))

        progress('nova-compute is stock, and has one shared CPU')
        openstack(_create_server(scenario.TOO_WIDE))
        (refused,) = stack.api.servers()
        fault = stack.api.wait_for_server(refused['id'], 'ERROR')['fault']
        progress(f'Stock Nova says: {fault["message"].strip()}')
        stack.api.delete_servers()

        progress('Restarting nova-compute with nova-priority')
        stack.hosts[_HOST].restart_nova(stack.api, layout)
        for server in scenario.SERVERS:
            openstack(_create_server(server))
        guests = _wait_for_guests(stack)

        print(f'\n{scenario.describe_host(dedicated, shared)}')
        domains = {server: vm.xml() for server, vm in guests.items()}
        print(scenario.placement_table(domains), end='\n\n')
        print(f'In Placement:\n{_cpu_claims(stack.api)}', end='\n\n')

        progress('Measuring')
        results = measurement.measure(
            stack,
            guests[scenario.HIGH],
            guests[scenario.ORDINARY],
            [guests[server] for server in scenario.LOWS],
        )
        print(f'\n{measurement.report(results)}\n')

        if keep:
            _keep(stack)
        progress('Cleaning up')
    progress('Done')


def _create_flavor(name: str, extra_specs: dict[str, str]) -> str:
    properties = ''.join(
        f'--property {key}={value} ' for key, value in extra_specs.items()
    )
    size = f'--vcpus {scenario.VCPUS.get(name, 1)} --ram 32 --disk 1'
    return f'flavor create {size} {properties}{name}'


def _cpu_claims(client: api.Client) -> str:
    """Show each class of CPUs that Placement has, and how much is used."""
    base = f'{api.PLACEMENT}/resource_providers'
    rows = []
    for provider in client.request('GET', base)['resource_providers']:
        inventories, usages = (
            client.request('GET', f'{base}/{provider["uuid"]}/{part}')[part]
            for part in ('inventories', 'usages')
        )
        for name, each in sorted(inventories.items()):
            if name.endswith('CPU'):
                capacity = inventory.vcpus_for(
                    each['total'] - each['reserved'], each['allocation_ratio']
                )
                rows.append(
                    (provider['name'], name, str(capacity), str(usages[name]))
                )
    return scenario.table(('Provider', 'Class', 'Capacity', 'Used'), rows)


def _create_server(server: scenario.Server) -> str:
    hint = f'--hint priority={server.hint} ' if server.hint else ''
    return (
        f'server create --image tiny --flavor {server.flavor} --nic none '
        f'{hint}{server.name}'
    )


def _wait_for_guests(stack: cloud.Cloud) -> dict[scenario.Server, guest.Guest]:
    """Wait until each guest has shown that it works, and rests again."""
    ids = {server['name']: server['id'] for server in stack.api.servers()}
    guests = {}
    for server in scenario.SERVERS:
        stack.api.wait_for_server(ids[server.name])
        guests[server] = stack.guest(ids[server.name])
        guests[server].start_work()
        guests[server].stop_work()
    return guests


def _keep(stack: cloud.Cloud) -> None:
    text = _HOW_TO_PLAY.format(
        enter=stack.write_entrance(_HOST),
        controller=stack.controller.sandbox.directory,
        host=stack.hosts[_HOST].sandbox.directory,
    )
    with contextlib.suppress(KeyboardInterrupt):
        print(text.lstrip(), flush=True)
        while True:
            signal.pause()
