"""The latest forecast, and the work that is under way on the next."""

from concurrent import futures
import math
import pathlib
from typing import Dict, List, NamedTuple, Optional, Tuple

from nova_priority.agent.forecast import launcher
from nova_priority.agent.forecast import worker
from nova_priority.forecast import rule

# However fast VMs come and go, we rest this long between two forecasts.
_REST_SECONDS = 5
_UNSTORED_STEPS_KEPT = 12


class Answer(NamedTuple):
    request: worker.Request
    forecast: rule.Forecast


class _Job(NamedTuple):
    request: worker.Request
    began: float
    future: 'futures.Future[rule.Forecast]'


class Outlook:
    """It runs one job at a time, and none of its methods waits."""

    def __init__(self, root: pathlib.Path) -> None:
        #: None at first, and whenever ``failure`` is set.
        self.answer: Optional[Answer] = None
        self.failure: Optional[str] = None
        #: Set this to have a new forecast made.
        self.is_wanted = False
        self._root = root
        self._job: Optional[_Job] = None
        self._next_at = -math.inf
        self._unstored: List[Tuple[int, Dict[str, float]]] = []

    def record(self, step: int, use: Dict[str, float]) -> None:
        """Keep a step's samples until a job has stored them."""
        self._unstored.append((step, use))
        del self._unstored[:-_UNSTORED_STEPS_KEPT]

    def is_due(self, now: float) -> bool:
        return self.is_wanted and not self._job and now >= self._next_at

    def ask(self, request: worker.Request, now: float) -> None:
        """Begin a job, which also stores the samples that we hold."""
        self.is_wanted = False
        request = request._replace(samples=list(self._unstored))
        self._job = _Job(request, now, launcher.start(self._root, request))

    def poll(self, now: float) -> None:
        """Take the result of the job, if it has one."""
        if not self._job:
            return
        request, began, future = self._job
        if not future.done():
            if now - began > launcher.TIMEOUT_SECONDS:
                self.answer, self.failure = None, 'Its process hangs.'
            return
        self._job, self._next_at = None, now + _REST_SECONDS
        error = future.exception()
        if error:
            self.answer, self.failure = None, str(error)
            return
        self.answer, self.failure = Answer(request, future.result()), None
        self._unstored = [
            each for each in self._unstored if each not in request.samples
        ]
