"""The report for other programs: as one document, and as rows."""

import re
from typing import Any, Dict, List

from nova_priority.report import summary
from nova_priority.report import words

COLUMNS = (
    *('scope', 'since', 'until', 'host', 'project', 'project_name'),
    *summary.Figures._fields[1:],
    'share_percent',
)
# A spreadsheet would run a cell that begins so. In some countries it also
# begins a cell at each semicolon.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@])')


def document(report: summary.Summary) -> Dict[str, Any]:
    return {
        **_period(report),
        'total': dict(report.total._asdict()),
        'hosts': [dict(each._asdict()) for each in report.hosts],
        'projects': [dict(each._asdict()) for each in report.projects],
        'notes': report.notes,
    }


def rows(report: summary.Summary) -> List[List[Any]]:
    """Return the cells of COLUMNS, safe to open in a spreadsheet."""
    period = _period(report)
    records = [
        {'scope': 'total', **period, **report.total._asdict()},
        *({'scope': 'host', **period, **h._asdict()} for h in report.hosts),
        *(
            {'scope': 'project', **period, **each._asdict()}
            for each in report.projects
        ),
    ]
    return [[_cell(each.get(name)) for name in COLUMNS] for each in records]


def _period(report: summary.Summary) -> Dict[str, str]:
    return {
        name: f'{words.moment(when):%Y-%m-%dT%H:%M:%SZ}'
        for name, when in report.period._asdict().items()
    }


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", words.name(value))
    return value
