"""Checks that Nova's running services have the overrides."""

import os
import shlex
import sys
import time
from typing import Iterator, List, Mapping, Optional, Tuple, Union

import nova_priority
from nova_priority import autoload
from nova_priority import conf as our_conf
from nova_priority import cpus
from nova_priority.agent.readings import snapshot
from nova_priority.checks import agreement
from nova_priority.checks import base
from nova_priority.checks import testimony
from nova_priority.checks import witness
from nova_priority.host import service_process
from nova_priority.host import writer
from nova_priority.overrides import inspection

_COMPUTE = 'nova-compute'
_NOT_FOUND = {
    'nova-api': 'If it runs in a web server, restart that after you install '
    'the package. Then create a server with --hint priority=x: each API node '
    'must refuse that.',
    'nova-compute': 'Start it, and read its log if it stops again.',
    'nova-scheduler': 'If it runs on this node, restart it after you install '
    'the package.',
}

_Witnessed = Tuple[service_process.Process, testimony.Testimony]


def overrides(site: base.CheckContext) -> base.CheckResults:
    """Check this command's own interpreter, which may not be the services'."""
    report = inspection.inspect()
    if report is None:
        yield base.unknown(
            f'Nova is not installed for {sys.executable}, so its overrides '
            'were not checked.',
            "Run this check in Nova's own environment or container too.",
        )
    else:
        yield _judge(report, sys.executable, autoload.is_on(os.environ))


def compute_overrides(site: base.CheckContext) -> base.CheckResults:
    for found in _examine(site, _COMPUTE):
        if not isinstance(found, base.CheckResult):
            yield _overrides_of(*found)
            continue
        yield base.unknown(
            'No running nova-compute could be asked whether it has them.',
            "See the check 'nova-compute'.",
        )
        # This may be why it is not running.
        for own in overrides(site):
            if own.result in (base.WARNING, base.FAILURE):
                yield own


def nova_compute(
    site: base.CheckContext, host: snapshot.Snapshot
) -> base.CheckResults:
    for found in _examine(site, _COMPUTE):
        if isinstance(found, base.CheckResult):
            yield found
            continue
        process, answer = found
        yield from [
            *_age(process, answer),
            *_configuration(site, process, answer),
        ] or [
            base.success(
                f'{_label(process)} reads {", ".join(answer.files)}, with the '
                'settings that were checked.'
            )
        ]


def nova_api(site: base.CheckContext) -> base.CheckResults:
    return _on_controller(site, 'nova-api')


def nova_scheduler(site: base.CheckContext) -> base.CheckResults:
    for result in _on_controller(site, 'nova-scheduler'):
        if result.result == base.FAILURE:
            result = base.warning(
                f'{result.details} Only the sale of lent CPUs, the filter and '
                'the weigher need it there.',
                result.fix or '',
            )
        yield result


def _on_controller(site: base.CheckContext, name: str) -> base.CheckResults:
    for found in _examine(site, name):
        if isinstance(found, base.CheckResult):
            yield found
        else:
            yield _overrides_of(*found)


def _examine(
    site: base.CheckContext, name: str
) -> List[Union[_Witnessed, base.CheckResult]]:
    """Return each process with its answer, or else why there is none."""
    processes = service_process.find(name, site.root)
    found = [
        each
        for process in processes
        if process.owner
        for each in _ask(process)
    ]
    if found:
        return found
    for process in processes:
        if not process.owner:
            details = (
                f'Process {process.pid} calls itself {name}, but is neither '
                "in that service's unit nor in a container. Any user can take "
                'that name, so it was not examined.'
            )
            return [base.unknown(details, f'Run {name} from its own unit.')]
    details = f'No running {name} was found, so it was not examined.'
    return [base.unknown(details, _NOT_FOUND[name])]


def _ask(
    process: service_process.Process,
) -> Iterator[Union[_Witnessed, base.CheckResult]]:
    if not (process.uid and process.gid):
        yield base.unknown(
            f'{_label(process)} runs as root or in its group, and this '
            'command runs no code of a service with such rights.',
            "Run it as the user nova. On a controller, 'nova-priority check "
            "--fleet' shows what each nova-compute reports of itself.",
        )
        return
    try:
        answer = testimony.take(process)
    except writer.HostError as error:
        yield base.unknown(
            f'Cannot run {_python(process)}, the interpreter of '
            f'{_label(process)}, as user {process.uid}: {error}',
            'Run this command as root. If that interpreter was replaced or '
            'removed, restart the service.',
        )
        return
    if not answer.is_ironic:
        yield process, answer


def _label(process: service_process.Process) -> str:
    return f'{process.owner} (process {process.pid})'


def _python(process: service_process.Process) -> str:
    return ' '.join(map(shlex.quote, process.python))


def _overrides_of(
    process: service_process.Process, answer: testimony.Testimony
) -> base.CheckResult:
    if not answer.package:
        return _missing(process)
    if not answer.report:
        return base.unknown(
            f'{_python(process)}, the interpreter of {_label(process)}, no '
            'longer finds Nova.',
            'Restart the service.',
        )
    result = _judge(
        answer.report, _label(process), autoload.is_on(process.environment())
    )
    if result.result == base.FAILURE:
        return result
    for problem in _age(process, answer):
        return problem
    if answer.version != nova_priority.__version__:
        return base.warning(
            f'{_label(process)} has release {answer.version}, from '
            f'{answer.package}, but this command is release '
            f'{nova_priority.__version__}.',
            'Upgrade or remove the older copy, and restart the service.',
        )
    folder = _changed_under(process, answer.ahead)
    if folder:
        return base.unknown(
            f'{folder} changed after {_label(process)} started. If a copy of '
            'nova-priority was removed from there, the service still runs it.',
            'Restart the service.',
        )
    return result


def _missing(process: service_process.Process) -> base.CheckResult:
    details = (
        f'{_label(process)} runs stock Nova: its interpreter, '
        f'{_python(process)}, cannot import nova-priority.'
    )
    flags = [flag for flag in process.python[1:] if flag[1:2] not in 'WX']
    if any(flag[0] == '-' and {'s', 'I'} & set(flag) for flag in flags):
        return base.failure(
            f"{details} With the flag -s or -I, Python ignores a user's "
            'packages and, on RPM hosts, what pip puts in /usr/local.',
            'Install the RPM or deb in place of that copy, and restart the '
            'service.',
        )
    return base.failure(
        f'{details} This command has it from '
        f'{os.path.dirname(nova_priority.__file__)}.',
        'Install it for that interpreter, and restart the service. An upgrade '
        'that makes a new virtualenv or image drops it, unless your '
        'deployment tool is told of it.',
    )


def _judge(
    report: inspection.Report, who: str, autoload_is_on: bool
) -> base.CheckResult:
    if report.fault:
        return base.failure(
            f'Nova would refuse to start: {report.fault}',
            'Install a release of nova-priority that supports this Nova. In '
            'patch mode, apply the whole series.',
        )
    if not (report.modes or autoload_is_on):
        return base.failure(
            f'{who} has {autoload.SWITCH} off and its Nova is not patched, so '
            'it ignores priority.',
            'Unset that in its environment, and restart the service.',
        )
    if not report.modes:
        return base.failure(
            f'The overrides are off for {who}, so Nova ignores priority: '
            'Python did not read nova_priority.pth, and Nova is not patched.',
            "Install the package in that interpreter's own site-packages, not "
            'on PYTHONPATH, or apply the patches to Nova.',
        )
    if not report.can_sell:
        return base.warning(
            'Active, but Nova lacks the patches for selling lent CPUs.',
            'Apply the rest of the series, on the controllers too, before you '
            'set [priority] low_inventory on any host.',
        )
    return base.success(
        f'Active for {who}, in {" and ".join(report.modes)} mode.'
    )


def _when(seconds: float) -> str:
    return time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(seconds))


def _age(
    process: service_process.Process, answer: testimony.Testimony
) -> base.CheckResults:
    if answer.installed > process.started:
        yield base.failure(
            f'{_label(process)} is older than the package, so it runs without '
            f'it or with an earlier copy. It started at '
            f'{_when(process.started)}, and the package changed at '
            f'{_when(answer.installed)}.',
            'Restart the service.',
        )


def _configuration(
    site: base.CheckContext,
    process: service_process.Process,
    answer: testimony.Testimony,
) -> base.CheckResults:
    try:
        if answer.unreadable:
            raise our_conf.InvalidConfig(our_conf.cause(answer.unreadable))
        differences = agreement.differences(
            agreement.from_text(answer.values), site.conf
        )
    except (our_conf.InvalidConfig, cpus.InvalidCPUSet) as error:
        yield base.unknown(
            f'Cannot read the configuration of {_label(process)} as user '
            f'{process.uid}: {error}',
            'Correct that before the service next starts.',
        )
        return
    if differences:
        yield base.failure(
            f'{_label(process)} reads other files or variables than those '
            f'that were checked. It reads '
            f'{", ".join(answer.files) or "no file"}, where '
            f'{"; ".join(differences)}.',
            'Put the settings in the files that the service reads, and name '
            "those: 'nova-priority --config-file FILE install'.",
        )
        return
    times = witness.change_times(our_conf.files_read(site.conf))
    # A container's own copies are no guide, for it makes them as it starts.
    if 'container' not in (process.owner or ''):
        times.update(answer.changed)
    edited = _changed_under(process, times)
    if edited:
        yield base.unknown(
            f'{edited} changed after {_label(process)} started, so the '
            'settings that it runs with are not known.',
            'Restart the service, unless you changed only options of the '
            'agent.',
        )


def _changed_under(
    process: service_process.Process, times: Mapping[str, float]
) -> Optional[str]:
    """Return a path that has changed since the process started."""
    return next((p for p in times if times[p] > process.started), None)
