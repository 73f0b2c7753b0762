"""Ask a running service's own interpreter what the service runs with."""

import functools
import json
import pathlib
from typing import Mapping, NamedTuple, Optional, Sequence

from nova_priority.checks import agreement
from nova_priority.host import service_process
from nova_priority.overrides import inspection

_WITNESS = pathlib.Path(__file__).with_name('witness.py')
OPTIONS = (*agreement.OPTIONS, ('DEFAULT', 'compute_driver'))


class Testimony(NamedTuple):
    #: The folder of this package. None if the service cannot import it.
    package: Optional[str] = None
    version: Optional[str] = None
    #: When the package or Nova's patches last changed, in Unix seconds.
    installed: float = 0
    report: Optional[inspection.Report] = None
    #: The files and folders of its configuration.
    files: Sequence[str] = ()
    #: The text of each of OPTIONS, if it is set.
    values: Sequence[Optional[str]] = ()
    #: Why its configuration cannot be read.
    unreadable: Optional[str] = None
    #: When each file and folder of its configuration last changed.
    changed: Mapping[str, float] = {}
    #: The same for the folders of packages that Python searches before ours.
    ahead: Mapping[str, float] = {}

    @property
    def is_ironic(self) -> bool:
        return bool(self.values) and 'ironic' in (self.values[-1] or '')


# Several checks want the answer, and it takes seconds.
@functools.lru_cache(maxsize=None)
def take(process: service_process.Process) -> Testimony:
    """Return the answer, or raise HostError."""
    question = {'argv': process.argv, 'options': OPTIONS}
    printed = service_process.run_python(
        process, _WITNESS.read_text(encoding='utf-8'), json.dumps(question)
    )
    answer = Testimony(**json.loads(printed.splitlines()[-1]))
    if answer.report:
        answer = answer._replace(report=inspection.Report(*answer.report))
    return answer
