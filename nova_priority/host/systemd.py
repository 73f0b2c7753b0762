"""Calls to systemd, which resets its units' cgroups unless it is told.

A call waits for systemd's answer, except inside :func:`in_background`.
"""

import atexit
import collections
import contextlib
import functools
import logging
import pathlib
import re
import threading
import time
from typing import Callable, Dict, Iterator, Optional, Tuple
import urllib.parse

from nova_priority import weights
from nova_priority.host import cgroups
from nova_priority.host import writer

LOG = logging.getLogger(__name__)

#: The first release that knows ``CPUWeight=idle``, and resets ``cpu.idle``.
IDLE_SINCE = 252

_BUS = 'run/dbus/system_bus_socket'
_MACHINED = 'org.freedesktop.machine1'
_MACHINED_FILE = f'usr/share/dbus-1/system-services/{_MACHINED}.service'
_FIRST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30.0
_CGROUPS = cgroups.ROOT / 'sys/fs/cgroup'
# How long a change to a slice waits for a VM that is starting there.
_START_SECONDS = 5.0

# What a call sets. A newer call with the same key replaces one that waits.
_Key = Tuple[str, ...]
_Call = Callable[[], object]


def is_running(root: pathlib.Path = cgroups.ROOT) -> bool:
    return (root / 'run/systemd/system').is_dir()


def places_vms(root: pathlib.Path = cgroups.ROOT) -> bool:
    """Tell whether libvirt can ask systemd-machined for a VM's cgroup."""
    bus = root / _BUS
    if not (is_running(root) and bus.exists()):
        return False
    has_file = (root / _MACHINED_FILE).exists()
    return _offers_machined(bus, has_file) if bus.is_socket() else has_file


@functools.lru_cache(maxsize=None)
def _offers_machined(bus: pathlib.Path, has_file: bool) -> bool:
    """Ask the bus once, as libvirt does.

    :param has_file: whether our root has machined. In a container that says
        nothing of the host, so it counts only if the bus does not answer.
    """
    command = [
        'busctl',
        f'--address=unix:path={urllib.parse.quote(str(bus))}',
        *('--timeout=2', 'call', 'org.freedesktop.DBus'),
        *('/org/freedesktop/DBus', 'org.freedesktop.DBus'),
        'ListActivatableNames',
    ]
    try:
        return f'"{_MACHINED}"' in writer.run(command).split()
    except writer.HostError as error:
        LOG.debug('Cannot ask the bus for %s: %s', _MACHINED, error)
        return has_file


@functools.lru_cache(maxsize=None)
def version() -> int:
    """Return the release of the running systemd, or raise HostError."""
    answer = writer.run(['systemctl', 'show', '--property=Version'])
    number = re.search(r'\d+', answer)
    if not number:
        raise writer.HostError(
            f'systemctl answered {answer!r} when asked for the version of '
            'systemd. It skips its commands, as it does in a chroot.'
        )
    return int(number[0])


def start(*units: str) -> None:
    """Start units. It may raise HostError."""
    _call(('start', *units), lambda: _systemctl('start', *units))


def set_properties(unit: str, **properties: object) -> None:
    """Set properties until reboot. It may raise HostError.

    systemd also writes the unit's cgroup. An empty string resets a property.
    """
    assignments = [f'{name}={value}' for name, value in properties.items()]
    _call((unit, *properties), lambda: _set(unit, *assignments))


def set_cpu_weight(unit: str, setting: weights.Setting) -> None:
    """Set ``CPUWeight`` as nearly as this release of systemd can."""

    def call() -> None:
        idle = setting.idle and version() >= IDLE_SINCE
        _set(unit, f'CPUWeight={"idle" if idle else setting.weight}')

    _call((unit, 'CPUWeight'), call)


def _set(unit: str, *assignments: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while _has_unfinished_vm(unit) and time.monotonic() < deadline:
        time.sleep(0.05)
    _systemctl('set-property', '--runtime', unit, *assignments)


def _has_unfinished_vm(unit: str) -> bool:
    """Tell whether libvirt is still making a VM's v1 cgroups in a slice.

    When systemd changes a slice, it removes the empty v1 cgroups below it.
    libvirt would then run that VM without any of its own.
    """
    # On v2 there is no such folder.
    scopes = (_CGROUPS / 'systemd' / unit).glob('machine-qemu*.scope')
    return any(
        not any(
            (_CGROUPS / 'cpu' / unit / scope.name / last).exists()
            for last in ('emulator', 'libvirt/emulator')
        )
        for scope in scopes
    )


def _systemctl(*arguments: str) -> None:
    # A systemctl that skips its commands exits with 0, but gives no version.
    version()
    writer.run(['systemctl', *arguments])


class Caller:
    """Makes calls on a thread, in turn, and repeats each until it works."""

    def __init__(self) -> None:
        #: Why calls are overdue, if any are.
        self.failure: Optional[str] = None
        self._calls: Dict[_Key, _Call] = collections.OrderedDict()
        self._changed = threading.Condition()
        self._closing = False
        # A systemctl that hangs must not keep the process from ending.
        self._thread = threading.Thread(target=self._run, daemon=True)

    def add(self, key: _Key, call: _Call) -> None:
        with self._changed:
            self._calls[key] = call
            self._changed.notify()
            if not self._thread.ident:
                self._thread.start()

    def close(self) -> None:
        """Give the calls that are left one more try, and drop the rest."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        if self._thread.ident:
            self._thread.join(writer.COMMAND_TIMEOUT)
        with self._changed:
            if self._calls:
                LOG.warning(
                    'systemd was not told of the last changes, and may undo '
                    'them when it reloads: %s',
                    ', '.join(map(' '.join, self._calls)),
                )
            self._calls.clear()

    def _run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closing)
                if not self._calls:
                    return
                key, call = next(iter(self._calls.items()))
            try:
                call()
            except writer.HostError as error:
                if self.failure is None:
                    LOG.warning('A call to systemd failed: %s', error)
                self.failure = str(error)
                with self._changed:
                    if self._closing:
                        return
                    # It goes to the back, so as not to hold up the others.
                    self._calls[key] = self._calls.pop(key)
                    self._changed.wait_for(lambda: self._closing, pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                continue
            with self._changed:
                if self._calls.get(key) is call:
                    del self._calls[key]
                if not self._calls:
                    self.failure, pause = None, _FIRST_PAUSE_SECONDS


_caller = Caller()
atexit.register(_caller.close)
_this_thread = threading.local()


@contextlib.contextmanager
def in_background() -> Iterator[None]:
    """Hand the calls to a thread, so that they neither wait nor raise.

    A late call writes the cgroup too. Whoever holds a cgroup file at another
    value than systemd was given must therefore check it in each cycle.
    """
    before, _this_thread.defers = is_in_background(), True
    try:
        yield
    finally:
        _this_thread.defers = before


def is_in_background() -> bool:
    return getattr(_this_thread, 'defers', False)


def failure() -> Optional[str]:
    """Return why calls in the background are overdue, if any are."""
    return _caller.failure


def _call(key: _Key, call: _Call) -> None:
    if is_in_background():
        _caller.add(key, call)
    else:
        call()
