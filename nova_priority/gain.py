"""What the agents and ``nova-priority report`` must agree on.

Both hosts and controllers import this, so it imports neither side.
"""

import json
from typing import NamedTuple, Optional

# The metrics, without the prefix nova_priority_. A host's own file has these
# as its series too. There, the value of a counter is its rise in the step.
ACCOUNTED = 'accounted_seconds_total'
LENT = 'cpu_lent_dedicated_seconds_total'
PINNED = 'cpu_pinned_seconds_total'
IS_ESTIMATE = 'cpu_lent_is_estimate'
DEDICATED = 'dedicated_cpus'
LENDABLE = 'lendable_cpus'
RATIO = 'low_allocation_ratio'
# Only the metrics have these.
SELLABLE = 'sellable_vcpus'
PROJECT_LENT = 'project_cpu_lent_dedicated_seconds_total'
PROJECT_INFO = 'project_info'
STARTED = 'accounts_start_time_seconds'

PROJECT_LABEL = 'project'
PROJECT_NAME_LABEL = 'project_name'

# Only the file has these series. The metrics have them for every class.
HIGH_RUN = 'high_vcpu_run_seconds_total'
HIGH_WAIT = 'high_vcpu_wait_seconds_total'
#: The series that tell a state. Each of the others adds up time.
GAUGES = (IS_ESTIMATE, DEDICATED, LENDABLE, RATIO)

_PROJECT_SERIES = 'project '


class Project(NamedTuple):
    id: str
    #: Empty if Nova does not give it.
    name: str = ''


def series_of(project: Project) -> str:
    """Return the name of the series with the time that a project borrowed."""
    return _PROJECT_SERIES + json.dumps(project)


def project_of(series: str) -> Optional[Project]:
    """Return the project that a series is about, if it is about one."""
    if not series.startswith(_PROJECT_SERIES):
        return None
    return Project(*json.loads(series[len(_PROJECT_SERIES) :]))
