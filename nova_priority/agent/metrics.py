"""The metrics that do not belong to a single resource."""

from typing import Dict, Iterator

from nova_priority import gain
from nova_priority import priority
from nova_priority.agent import resource
from nova_priority.agent import status
from nova_priority.agent.readings import snapshot
from nova_priority.agent.readings import usage
from nova_priority.host import domains
from nova_priority.host import protection

_TIMES = (
    ('cpu_seconds_total', 'CPU time used'),
    ('vcpu_run_seconds_total', 'Time that vCPUs ran'),
    ('vcpu_wait_seconds_total', 'Time that vCPUs waited for a CPU'),
)


def vm_labels(vm: domains.Domain) -> Dict[str, str]:
    return {
        'uuid': vm.uuid,
        'domain': vm.name,
        'priority': usage.class_of(vm),
        gain.PROJECT_LABEL: vm.project_id,
    }


def of_usage(
    vms: snapshot.Domains, reading: usage.Reading
) -> Iterator[resource.Metric]:
    of_vms = [
        (vm_labels(vm), reading.vms[vm.pid])
        for vm in vms
        if vm.pid in reading.vms
    ]
    for index, (name, meaning) in enumerate(_TIMES):
        yield resource.Metric(
            f'vm_{name}',
            resource.COUNTER,
            f'{meaning}, by VM.',
            [(labels, times[index]) for labels, times in of_vms],
        )
        yield resource.Metric(
            f'class_{name}',
            resource.COUNTER,
            f'{meaning}, by class.',
            [
                ({'priority': vm_class}, times[index])
                for vm_class, times in reading.classes.items()
            ],
        )
    classes = [usage.class_of(vm) for vm in vms]
    yield resource.Metric(
        'vms',
        resource.GAUGE,
        'Running VMs.',
        [({'priority': name}, classes.count(name)) for name in usage.CLASSES],
    )
    yield resource.Metric(
        'cpu_lent_seconds_total',
        resource.COUNTER,
        'CPU time that low VMs used, on shared and dedicated CPUs.',
        [({}, reading.classes[priority.LOW].cpu)],
    )
    yield resource.Metric(
        'cpu_idle_seconds_total',
        resource.COUNTER,
        'CPU time that nothing used.',
        [({}, reading.idle)],
    )


def of_agent(
    current: status.Status, errors: Dict[str, int]
) -> Iterator[resource.Metric]:
    reports = current.resources.items()
    yield resource.Metric(
        'mechanism',
        resource.GAUGE,
        '1 for the mechanism that holds low VMs back, except during relief.',
        [
            ({'mechanism': name}, name == current.mechanism)
            for name in protection.MECHANISMS
        ],
    )
    yield resource.Metric(
        'in_force',
        resource.GAUGE,
        '1 if all that a resource set has been read back from the host.',
        [
            ({'resource': name}, report.in_force)
            for name, report in reports
            if report.enabled
        ],
    )
    yield resource.Metric(
        'repairs_total',
        resource.COUNTER,
        'Settings that something else changed and the agent put right.',
        [({'resource': name}, report.repairs) for name, report in reports],
    )
    yield resource.Metric(
        'errors_total',
        resource.COUNTER,
        'Failed writes and cycles.',
        [({'resource': name}, count) for name, count in errors.items()],
    )
    yield resource.Metric(
        'feature_missing',
        resource.GAUGE,
        '1 for each feature that this host cannot give.',
        [
            ({'resource': name, 'feature': feature}, 1)
            for name, report in reports
            for feature in sorted({each.feature for each in report.missing})
        ],
    )
    yield resource.Metric(
        'reload_failed',
        resource.GAUGE,
        '1 if the last reload was refused.',
        [({}, current.reload_error is not None)],
    )
