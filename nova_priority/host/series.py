"""Named series of numbers at five-minute steps, kept in an SQLite file.

Each call opens the file and may wait for the disk, so the agent's loop must
leave the calls to another thread or process.
"""

import contextlib
import logging
import math
import os
import pathlib
import sqlite3
import struct
from typing import Dict, Iterable, Iterator, List, Mapping, Optional, Tuple
import zlib

LOG = logging.getLogger(__name__)

#: The folder for what must outlast a reboot, relative to the root.
STATE_DIR = 'var/lib/nova-priority'
FORMAT = 1
STEP_SECONDS = 300
STEPS_PER_DAY = 24 * 60 * 60 // STEP_SECONDS

#: For each step, the value of each series that has one.
Samples = Mapping[int, Mapping[str, float]]

_LOCK_WAIT_SECONDS = 10
_DAMAGED_FILES_KEPT = 5
# SQLite gives these the same class as a full disk or a lock.
_SIGNS_OF_DAMAGE = ('Could not decode', 'no such ')
# A turn counts the steps in the order in which they were written. A step's
# samples share one row, since a row for each is far slower to read.
_TABLES = (
    'steps (step INTEGER PRIMARY KEY, turn INTEGER, checksum INTEGER,'
    ' samples BLOB)',
    'series (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT UNIQUE,'
    ' turn INTEGER)',
)
# The id of a series, and its value.
_SAMPLE = struct.Struct('<Id')


class StoreError(Exception):
    """The file cannot be used. The text names it and the cause."""


class Damaged(StoreError):
    """The file does not hold what we wrote."""


def step_of(unix_time: float) -> int:
    """Return the number of the step in which a time falls."""
    return int(unix_time // STEP_SECONDS)


class Store:
    """One file. One process may add to it while others read.

    Age is counted in steps written, and never by the clock. So a clock that
    jumps ahead expires nothing. One that jumps back comes to steps that have
    values already, and the larger value stays.

    :param name: the file's name, without a suffix.
    :param days: how many days' worth of steps to keep.
    :param max_series: beyond this, the series written longest ago go.
    """

    def __init__(
        self, root: pathlib.Path, name: str, days: int, max_series: int
    ) -> None:
        self.path = root.absolute() / STATE_DIR / f'{name}.sqlite'
        self._max_steps = days * STEPS_PER_DAY
        self._max_series = max_series

    def add(self, samples: Samples) -> None:
        """Store all of the samples or, even in a power cut, none of them.

        A damaged file is set aside, and a new one is begun.

        :raises StoreError: also for a file of a later format.
        """
        try:
            self._add(samples)
        except Damaged as error:
            self.set_aside(error)
            self._add(samples)

    def read(
        self, steps: range, names: Optional[Iterable[str]] = None
    ) -> Dict[str, List[Optional[float]]]:
        """Return some series, or all, with a value or None for each step.

        A series that has no value in those steps is left out.

        :param steps: consecutive steps.
        :raises StoreError: but not if there is no file yet.
        """
        wanted = None if names is None else set(names)
        with self._errors():
            try:
                self.path.stat()
            except FileNotFoundError:
                return {}
            if not os.access(self.path, os.R_OK):
                raise StoreError(f'Cannot read {self.path}. Run this as root.')
            with self._transaction('DEFERRED') as db:
                return _read(db, steps, wanted) if self._is_set_up(db) else {}

    def set_aside(self, cause: Damaged) -> None:
        """Rename a damaged file. Only the process that adds may call this."""
        with self._errors():
            for number in range(1, _DAMAGED_FILES_KEPT + 1):
                aside = self.path.with_suffix(f'.damaged{number}')
                if not aside.exists():
                    self.path.rename(aside)
                    LOG.warning('%s It is now %s.', cause, aside)
                    return
        raise StoreError(
            f'{cause} That has happened {_DAMAGED_FILES_KEPT} times before. '
            'Check the disk, and remove the files named *.damaged* there.'
        )

    def _add(self, samples: Samples) -> None:
        with self._errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                # Whoever can open the file could lock the agent out of it.
                self.path.touch(0o600)
            with self._transaction('IMMEDIATE') as db:
                if not self._is_set_up(db):
                    for table in _TABLES:
                        db.execute(f'CREATE TABLE {table}')
                    db.execute(f'PRAGMA user_version = {FORMAT}')
                query = 'SELECT coalesce(max(turn), 0) + 1 FROM series'
                (first,) = db.execute(query).fetchone()
                for turn, (step, values) in enumerate(samples.items(), first):
                    _insert(db, turn, step, values, self._max_series)
                _trim(db, self._max_steps)

    def _is_set_up(self, db: sqlite3.Connection) -> bool:
        (version,) = db.execute('PRAGMA user_version').fetchone()
        if version > FORMAT:
            raise StoreError(
                f'{self.path} has format {version}, from a later release. '
                'Upgrade nova-priority again, or move the file away.'
            )
        (tables,) = db.execute(
            'SELECT count(*) FROM sqlite_master'
            " WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        ).fetchone()
        if (version, tables) not in ((0, 0), (FORMAT, len(_TABLES))):
            raise Damaged(f'{self.path} is damaged: it has other tables.')
        return bool(tables)

    @contextlib.contextmanager
    def _transaction(self, kind: str) -> Iterator[sqlite3.Connection]:
        db = sqlite3.connect(
            f'{self.path.as_uri()}?mode=rw',
            timeout=_LOCK_WAIT_SECONDS,
            isolation_level=None,
            uri=True,
        )
        # Closing rolls back whatever was not committed.
        with contextlib.closing(db):
            db.execute('PRAGMA synchronous = FULL')
            db.execute(f'BEGIN {kind}')
            yield db
            db.execute('COMMIT')

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError, UnicodeError) as error:
            if isinstance(
                error, (OSError, sqlite3.OperationalError)
            ) and not str(error).startswith(_SIGNS_OF_DAMAGE):
                raise StoreError(
                    f'Cannot use {self.path}: {error}.'
                ) from error
            raise Damaged(f'{self.path} is damaged: {error}.') from error


def _insert(
    db: sqlite3.Connection,
    turn: int,
    step: int,
    values: Mapping[str, float],
    max_series: int,
) -> None:
    values = {name: v for name, v in values.items() if math.isfinite(v)}
    if not values:
        return
    db.executemany(
        'UPDATE series SET turn = ? WHERE name = ?',
        [(turn, name) for name in values],
    )
    known = set(_names(db).values())
    db.executemany(
        'INSERT INTO series (turn, name) VALUES (?, ?)',
        [(turn, name) for name in values if name not in known],
    )
    # Among equals the newest series goes, since it has the least to lose.
    db.execute(
        'DELETE FROM series WHERE id NOT IN'
        ' (SELECT id FROM series ORDER BY turn DESC, id LIMIT ?)',
        (max_series,),
    )
    old: Dict[int, float] = {}
    for _, samples in _rows(db, range(step, step + 1)):
        old.update(samples)
    packed = b''.join(
        _SAMPLE.pack(
            number,
            max(old.get(number, -math.inf), values.get(name, -math.inf)),
        )
        for number, name in _names(db).items()
        if number in old or name in values
    )
    db.execute(
        'INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?)',
        (step, turn, zlib.crc32(packed, step), packed),
    )


def _trim(db: sqlite3.Connection, max_steps: int) -> None:
    db.execute(
        'DELETE FROM steps WHERE step IN'
        ' (SELECT step FROM steps ORDER BY turn DESC LIMIT -1 OFFSET ?)',
        (max_steps,),
    )


def _names(db: sqlite3.Connection) -> Dict[int, str]:
    return dict(db.execute('SELECT id, name FROM series'))


def _rows(
    db: sqlite3.Connection, steps: range
) -> Iterator[Tuple[int, Iterable[Tuple[int, float]]]]:
    """Yield each stored step, with its series' ids and their values."""
    for step, checksum, packed in db.execute(
        'SELECT step, checksum, samples FROM steps WHERE step BETWEEN ? AND ?',
        (steps.start, steps.stop - 1),
    ):
        # SQLite checks its pages' structure, but not what they hold.
        if type(packed) is not bytes or zlib.crc32(packed, step) != checksum:
            LOG.warning('The damaged step %d counts as a gap.', step)
        else:
            yield step, _SAMPLE.iter_unpack(packed)


def _read(
    db: sqlite3.Connection, steps: range, wanted: Optional[Iterable[str]]
) -> Dict[str, List[Optional[float]]]:
    names = {
        number: name
        for number, name in _names(db).items()
        if wanted is None or name in wanted
    }
    found: Dict[int, List[Optional[float]]] = {}
    # Equal values share one object, which saves most of the memory.
    shared: Dict[float, float] = {}
    for step, samples in _rows(db, steps):
        index = step - steps.start
        for number, value in samples:
            if number not in found:
                if number not in names:
                    continue
                found[number] = [None] * len(steps)
            found[number][index] = shared.setdefault(value, value)
    return {names[number]: values for number, values in found.items()}
