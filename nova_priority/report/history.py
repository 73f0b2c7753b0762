"""What a report is made from, whether a host's file or Prometheus gave it."""

from typing import Dict, List, Mapping, NamedTuple, Optional

#: A host's file has a sample this often, so no shorter time can be told apart.
SHORTEST_SECONDS = 300
# This makes hours of a week, and is about all that a chart can show.
_MOST_WINDOWS = 168


class NoReport(Exception):
    """There is nothing to report on. The text says why, and what to do."""


class Period(NamedTuple):
    """Unix times. The period is cut into windows of equal length."""

    since: int
    until: int

    @property
    def seconds(self) -> int:
        return self.until - self.since

    @property
    def windows(self) -> int:
        return min(self.seconds // SHORTEST_SECONDS, _MOST_WINDOWS)

    def edge(self, window: int) -> float:
        """Return when a window begins, and the one before it ends."""
        return self.since + self.seconds * window / self.windows


class Window(NamedTuple):
    """One host in one window. Times are seconds, and None means unknown."""

    #: How much of the window the other figures cover.
    covered: float
    dedicated_cpus: Optional[float] = None
    #: The CPU time of pinned VMs on the dedicated CPUs.
    pinned: Optional[float] = None
    #: That of low VMs.
    lent: Optional[float] = None
    is_estimate: bool = False
    #: By project id. These may add up to less than ``lent``.
    projects: Mapping[str, float] = {}
    #: How long the high VMs' vCPUs ran, and how long they waited.
    high_run: float = 0.0
    high_wait: float = 0.0
    #: The lowest forecast that the agent made.
    lendable_cpus: Optional[float] = None


class Host(NamedTuple):
    name: str
    #: By number. A window without data is left out.
    windows: Dict[int, Window]
    #: The forecast and ``low_allocation_ratio`` at the period's end.
    lendable_cpus: Optional[float] = None
    ratio: Optional[float] = None
    #: Whether its agent kept no accounts for some of the period.
    had_older_agent: bool = False


class History(NamedTuple):
    period: Period
    hosts: List[Host]
    #: By id, the latest that is known.
    project_names: Dict[str, str]
