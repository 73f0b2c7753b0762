"""Checks that Nova's services run with the overrides."""

import os
import pathlib
import sys
from typing import Dict

from nova_priority import autoload
from nova_priority.agent.readings import snapshot
from nova_priority.checks import base
from nova_priority.host import procfs
from nova_priority.overrides import inspection


def overrides(site: base.CheckContext) -> base.CheckResults:
    report = inspection.inspect()
    if report is None:
        yield base.warning(
            f'Nova is not installed for {sys.executable}, so its overrides '
            'were not checked.',
            "Run this check in Nova's own environment or container too.",
        )
    elif report.fault:
        yield base.failure(
            f'Nova would refuse to start: {report.fault}',
            'Install a release of nova-priority that supports this Nova. In '
            'patch mode, apply the whole series.',
        )
    elif not report.modes:
        yield base.failure(
            'The overrides are off, so Nova ignores priority.',
            f'Unset {autoload.SWITCH}, or apply the patches to Nova. Install '
            'this package from a wheel, so that its .pth file is read.',
        )
    elif not report.can_sell:
        yield base.warning(
            'Active, but Nova lacks the patches for selling lent CPUs.',
            'Apply the rest of the series, on the controllers too, before you '
            'set [priority] low_inventory on any host.',
        )
    else:
        yield base.success(f'Active, in {" and ".join(report.modes)} mode.')


def nova_compute(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    for process in (site.root / 'proc').glob('[0-9]*'):
        try:
            command = procfs.read(f'{process}/cmdline') or b''
        except PermissionError:
            continue
        # The script's name may come after the interpreter and one flag.
        program, *arguments = map(os.path.basename, command.split(b'\0')[:3])
        if program == b'nova-compute' or (
            b'python' in program and b'nova-compute' in arguments
        ):
            yield _running(process)
            return
    yield base.warning(
        'It is not running, or not visible from here.',
        'Start it. Restart it after installing or upgrading this package.',
    )


def _running(process: pathlib.Path) -> base.CheckResult:
    report = inspection.inspect()
    if (
        report
        and inspection.PATCH not in report.modes
        and not autoload.is_on(_environment(process))
    ):
        return base.failure(
            f'Process {process.name} has {autoload.SWITCH} off and its Nova '
            'is not patched, so it ignores priority.',
            "Unset that in the service's environment, and restart it.",
        )
    return base.success(f'Running, as process {process.name}.')


def _environment(process: pathlib.Path) -> Dict[str, str]:
    """Return a process's environment, or nothing if we cannot read it."""
    try:
        text = os.fsdecode((process / 'environ').read_bytes())
    except OSError:
        return {}
    pairs = (entry.partition('=') for entry in text.split('\0'))
    return {name: value for name, _, value in pairs}
