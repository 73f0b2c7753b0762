"""The libvirt hook: whether it is in place, and was seen to work."""

import contextlib
import os
import pathlib
import re
import shlex
import time
from typing import List, Optional

from nova_priority import installation
from nova_priority.agent.readings import snapshot
from nova_priority.checks import base
from nova_priority.checks import witness
from nova_priority.host import daemons
from nova_priority.host import domains
from nova_priority.host import enforcers
from nova_priority.host import hook_records
from nova_priority.host import libvirt_daemon
from nova_priority.host import selinux

# Where the wrapper looks for a program that it names without a folder.
_HOOK_PATH = ('/usr/local/bin', '/usr/bin', '/bin')
# How long we wait for a self-test that a reload has just begun.
_TEST_SECONDS = 30
# The exit statuses of env, and of the program for an error that it caught.
_REFUSED, _NOT_FOUND, _CAUGHT = '126', '127', '3'
_VIRTUALENV = (
    'Its virtualenv may have been deleted or its Python upgraded, as by an '
    'upgrade of OpenStack-Ansible.'
)


def install_advice(site: base.CheckContext) -> str:
    return (
        "Run 'nova-priority install' where libvirt runs, and 'systemctl "
        f"daemon-reload', then {libvirt_daemon.reload_advice(site.root)}."
    )


def hook(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    daemon = libvirt_daemon.find(site.root)
    scripts = enforcers.hook_scripts(site.root)
    # libvirt's container is exempt from the host's policy.
    if daemon.root() == site.root and selinux.blocks_hooks(site.root):
        yield base.failure(
            selinux.PROBLEM + ('' if scripts else ' Ours is not in use.'),
            installation.SELINUX_FIX,
            fatal=bool(scripts),
        )
    elif scripts:
        yield _fault(site, daemon, scripts) or _evidence(
            site, host, daemon, scripts
        )
    else:
        where = '' if daemon.root() == site.root else " in libvirt's container"
        yield base.warning(
            f'It is not installed{where}. A low VM that arrives from a stock '
            'host or a saved state keeps its old CPUs, and without systemd '
            'nothing makes the partitions after a reboot.',
            install_advice(site),
        )


def _fault(
    site: base.CheckContext,
    daemon: libvirt_daemon.Daemon,
    scripts: List[pathlib.Path],
) -> Optional[base.CheckResult]:
    """Find what shows in the files that the hook cannot work."""
    root = daemon.root()
    only = root / 'etc' / installation.ONLY_HOOK
    if only not in scripts and not installation.runs_hook_folder(root):
        return base.failure(
            f'libvirt before 6.5 runs {only} alone, which does not call it.',
            install_advice(site),
        )
    for script in scripts:
        program = _program(script)
        if program and not _exists(program, root, site.root):
            return base.failure(
                f'{script} does nothing: it cannot find {program}. The '
                f'package may have been removed. {_VIRTUALENV}',
                install_advice(site),
            )
    return None


def _program(script: pathlib.Path) -> Optional[str]:
    """Return what a copy of our wrapper runs, or None for another script."""
    found = re.search(r'(?m)^HOOK=(.+)\n(?s:.*)"\$HOOK" "\$@"', _text(script))
    return shlex.split(found[1])[0] if found else None


def _text(script: pathlib.Path) -> str:
    return os.fsdecode(script.read_bytes())


def _exists(program: str, root: pathlib.Path, host: pathlib.Path) -> bool:
    paths = [os.path.join(folder, program) for folder in _HOOK_PATH]
    if root == host:
        return any(map(os.path.exists, paths))
    # A link in a container leads to a file of that container.
    return any(os.path.lexists(f'{root}{path}') for path in paths)


def _evidence(
    site: base.CheckContext,
    host: snapshot.Snapshot,
    daemon: libvirt_daemon.Daemon,
    scripts: List[pathlib.Path],
) -> base.CheckResult:
    records = _settled_records(daemon.root())
    reload = libvirt_daemon.reload_advice(site.root)
    failure = records.standing_failure()
    if failure:
        return base.failure(
            f'It failed {_describe(failure)}: {_cause(failure, daemon)}'
            f'{_last_call(records)}',
            f'Correct that, then {reload}, which tests the hook again.',
        )
    # Not the time of modification, which a package sets to that of its build.
    installed = max(script.stat().st_ctime for script in scripts)
    success = records.last_success()
    if success and success.time >= installed:
        return _works(site, daemon, records, success)
    if not any(map(_program, scripts)):
        return base.unknown(
            f'{scripts[0]} is a wrapper of your own, which leaves no record.',
            'Make sure that it passes on its arguments, input and output, and '
            "never fails; or use 'nova-priority install'.",
        )
    if not any(hook_records.FOLDER in _text(script) for script in scripts):
        return base.unknown(
            f'{scripts[0]} is from an earlier release, and leaves no record. '
            'AppArmor may keep it from running the program.',
            install_advice(site),
        )
    called = records.called.time if records.called else 0
    started = daemon.started()
    fix = f'To have libvirt find and test the hook, {reload}.'
    if started and called < started < installed:
        return base.failure(
            f'{daemon.name} has not been reloaded since the hook was '
            'installed, and has never been seen to run it.',
            fix,
        )
    for vm in (*host.high, *host.low):
        if called < installed < _started(vm):
            return base.failure(
                f'{vm.name} has started since the hook was installed, but '
                f'{daemon.name} did not run the hook, or the hook cannot '
                f'write to /{hook_records.FOLDER}.',
                fix,
            )
    return base.unknown(
        'It is installed, but has not been seen to work since then or since '
        f'the host booted.{_last_call(records)}',
        fix,
    )


def _settled_records(root: pathlib.Path) -> hook_records.Records:
    deadline = time.monotonic() + _TEST_SECONDS
    while True:
        records = hook_records.read(root)
        if not records.is_testing() or time.monotonic() > deadline:
            return records
        time.sleep(0.2)


def _started(vm: domains.Domain) -> float:
    with contextlib.suppress(FileNotFoundError):
        return pathlib.Path(vm.state_file).with_suffix('.pid').stat().st_mtime
    return 0


def _works(
    site: base.CheckContext,
    daemon: libvirt_daemon.Daemon,
    records: hook_records.Records,
    success: hook_records.Record,
) -> base.CheckResult:
    details = f'It last worked {_describe(success)}.'
    if records.called and records.called.time > success.time:
        details += _last_call(records)
    failure = records.last_failure()
    if failure:
        details += (
            f' It last failed {_describe(failure)}: {_cause(failure, daemon)}'
        )
    if records.is_testing():
        return base.unknown(
            f'Its self-test has not ended. {details}', 'Check again later.'
        )
    defaults = daemon.root() / 'etc' / installation.DEFAULTS
    for path, changed in witness.change_times([str(defaults)]).items():
        if changed > success.time:
            return base.unknown(
                f'{details} But {path} has changed since then.',
                'To test the hook with it, '
                f'{libvirt_daemon.reload_advice(site.root)}.',
            )
    ours, its = (root / daemons.RUN_DIR for root in (site.root, daemon.root()))
    if not (ours.exists() and ours.samefile(its)):
        return base.warning(
            f"{details} But libvirt's container has a /{daemons.RUN_DIR} of "
            'its own, so the hook and the agent work against each other.',
            "Mount the host's folder in the container.",
        )
    test = records.successes.get(hook_records.SELF_TEST)
    if site.mixing and test and test.status and not test.message:
        return base.warning(
            f"{details} But it found none of Nova's configuration, so a low "
            'VM that migrates in or resumes keeps its old CPUs.',
            "Give 'nova-priority install' the --config-file of nova-compute, "
            "or mount that file in libvirt's container, then "
            f'{libvirt_daemon.reload_advice(site.root)}.',
        )
    return base.success(details)


def _last_call(records: hook_records.Records) -> str:
    called = records.called
    return f' libvirt last called it {_describe(called)}.' if called else ''


def _describe(record: hook_records.Record) -> str:
    when = time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime(record.time))
    call = f' ({record.operation} of {record.subject})'
    return f'at {when}{call if record.subject else ""}'


def _cause(failure: hook_records.Record, daemon: libvirt_daemon.Daemon) -> str:
    if not failure.status:
        return 'The record is empty, so /run may be full.'
    message = f'{failure.message.rstrip(".") or "It gave no message"}.'
    if failure.status == _CAUGHT:
        return message.partition(f'{failure.operation}: ')[2] or message
    cause = f'{message} The exit status was {failure.status}.'
    if failure.status == _NOT_FOUND:
        return f'{cause} The program or its Python is gone. {_VIRTUALENV}'
    if failure.status != _REFUSED:
        return cause
    refused = (
        f'{cause} The program may not be executable, or its file system may '
        'be mounted noexec.'
    )
    profile = daemon.apparmor_profile()
    if not profile:
        return refused
    return (
        f"{refused} Or AppArmor's profile {profile} refused it: look for "
        "DENIED in 'journalctl -k'."
    )
