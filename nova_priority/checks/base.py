"""What a check is given, and what it answers."""

import pathlib
from typing import Iterator, NamedTuple, Optional

from oslo_config import cfg

SUCCESS = 'success'
WARNING = 'warning'
FAILURE = 'failure'
#: It could not be examined. The exit code is that of a warning.
UNKNOWN = 'unknown'
#: In the order of their exit codes.
RESULTS = (SUCCESS, WARNING, FAILURE)


class CheckContext(NamedTuple):
    conf: cfg.ConfigOpts
    #: The host's file system.
    root: pathlib.Path

    @property
    def sysfs(self) -> pathlib.Path:
        return self.root / 'sys/devices/system'

    @property
    def mixing(self) -> bool:
        return self.conf.compute.cpu_priority_mix_enable


class CheckResult(NamedTuple):
    result: str
    details: str
    fix: Optional[str] = None


CheckResults = Iterator[CheckResult]

# The names that release 1.0.0 had.
Site = CheckContext
Verdict = CheckResult
Verdicts = CheckResults


def success(details: str) -> CheckResult:
    return CheckResult(SUCCESS, details)


def warning(details: str, fix: str) -> CheckResult:
    return CheckResult(WARNING, details, fix)


def unknown(details: str, fix: str) -> CheckResult:
    return CheckResult(UNKNOWN, details, fix)


def failure(details: str, fix: str, fatal: bool = True) -> CheckResult:
    """:param fatal: False makes it a warning, for when no high VM suffers."""
    return CheckResult(FAILURE if fatal else WARNING, details, fix)
