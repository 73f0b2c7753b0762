"""The one way to change the host."""

import enum
import logging
import os
import pathlib
import subprocess
from typing import Callable, Dict, NamedTuple, Optional, Sequence

LOG = logging.getLogger(__name__)

COMMAND_TIMEOUT = 10
# Failures of VMs that have since gone must not pile up.
_FAILURES_KEPT = 1000
# In a container with the host's process ids, systemctl believes that it is in
# a chroot. It would skip the command, and exit with 0.
_ENVIRONMENT = {'SYSTEMD_IGNORE_CHROOT': '1', 'SYSTEMD_OFFLINE': '0'}


class HostError(Exception):
    """The host refused a change, or could not be asked."""


class Outcome(enum.Enum):
    UNCHANGED = 'unchanged'
    #: In a dry run, that it would have been.
    CHANGED = 'changed'
    #: The cgroup or process has ended, which is no error.
    GONE = 'gone'
    FAILED = 'failed'


class Change(NamedTuple):
    target: str
    old: str
    new: str
    reason: str

    def __str__(self) -> str:
        old = self.old or 'empty'
        return f'{self.target}: {old} -> {self.new} ({self.reason})'


def _log(change: Change) -> None:
    LOG.debug('%s', change)


def run(command: Sequence[str]) -> str:
    """Return a command's output, or raise HostError."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, **_ENVIRONMENT},
            encoding='utf-8',
            errors='replace',
            timeout=COMMAND_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(str(error)) from error
    if done.returncode:
        raise HostError(f'{" ".join(command)}: {done.stderr.strip()}')
    return done.stdout


def _get(path: pathlib.Path) -> str:
    # Cheaper than read_text(), which counts five times a second.
    with open(path, 'rb', buffering=0) as file:
        return file.read().decode().strip()


def put(path: pathlib.Path, value: str) -> None:
    """Write a control file, inside an action of :meth:`Writer.ensure`."""
    # The kernel takes one write as one value, and ignores an empty one.
    descriptor = os.open(str(path), os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f'{value}\n'.encode())
    finally:
        os.close(descriptor)


class Writer:
    """Read, compare, change only what differs, and read it back.

    :param dry_run: report each change without making it.
    :param strict: raise HostError on a failure. Otherwise it is counted, and
        logged unless the target last failed in the same way.
    :param report: called with each change.
    """

    def __init__(
        self,
        dry_run: bool = False,
        strict: bool = False,
        report: Callable[[Change], None] = _log,
    ) -> None:
        self.dry_run = dry_run
        self.changes = 0
        self.errors = 0
        self.last_failure = ''
        self._strict = strict
        self._report = report
        self._failures: Dict[str, str] = {}

    def ensure(
        self,
        target: str,
        wanted: str,
        reason: str,
        read: Callable[[], str],
        act: Callable[[], object],
        holds: Optional[Callable[[str], bool]] = None,
        owner: Optional[pathlib.Path] = None,
    ) -> Outcome:
        """Bring anything on the host to a wanted state.

        :param read: returns the present state.
        :param act: changes it. Both may raise OSError or HostError.
        :param holds: tells whether a state will do, if others than
            ``wanted`` itself will.
        :param owner: a folder whose absence means that the target has ended.
        """
        holds = holds or (lambda state: state == wanted)
        try:
            old = read()
            if holds(old):
                self._failures.pop(target, None)
                return Outcome.UNCHANGED
            if not self.dry_run:
                act()
                new = read()
                if not holds(new):
                    raise HostError(f'it reads back as {new!r}')
        except (OSError, HostError) as error:
            if owner and not owner.exists():
                return Outcome.GONE
            return self.fail(
                target, f'Cannot set {target} to {wanted} ({reason}): {error}'
            )
        self._failures.pop(target, None)
        self.changes += 1
        self._report(Change(target, old, wanted, reason))
        return Outcome.CHANGED

    def write(
        self,
        path: pathlib.Path,
        value: str,
        reason: str,
        holds: Optional[Callable[[str], bool]] = None,
    ) -> Outcome:
        """Give a control file a value."""
        return self.ensure(
            str(path),
            value,
            reason,
            read=lambda: _get(path),
            act=lambda: put(path, value),
            holds=holds,
            owner=path.parent,
        )

    def mkdir(self, path: pathlib.Path, reason: str) -> Outcome:
        return self.ensure(
            str(path),
            'present',
            reason,
            read=lambda: 'present' if path.is_dir() else 'absent',
            act=lambda: path.mkdir(exist_ok=True),
        )

    def raise_failure(self) -> None:
        """Raise HostError for the last failure, if there has been any."""
        if self.errors:
            raise HostError(self.last_failure)

    def fail(self, target: str, message: str) -> Outcome:
        """Record that a target cannot be brought to its wanted state."""
        self.errors += 1
        self.last_failure = message
        if self._strict:
            raise HostError(message)
        if self._failures.get(target) != message:
            if len(self._failures) >= _FAILURES_KEPT:
                self._failures.clear()
            self._failures[target] = message
            LOG.warning('%s', message)
        return Outcome.FAILED
