"""What the hook's wrapper has recorded of its calls since the host booted.

The wrapper is a shell script, so a record is a file of four lines, and its
time is the file's. Each kind of call has a file for its last success and one
for its last failure.
"""

import pathlib
from typing import Dict, NamedTuple, Optional

from nova_priority.host import daemons

FOLDER = f'{daemons.RUN_DIR}/hook'
SELF_TEST = 'self-test'


class Record(NamedTuple):
    #: In Unix seconds.
    time: float
    operation: str
    #: The domain or, for a self-test, the daemon.
    subject: str
    status: str
    #: The error or, for a self-test that passed, the files that it read.
    message: str


class Records(NamedTuple):
    #: The last call, also if it was for an ordinary VM and ran no program.
    called: Optional[Record]
    successes: Dict[str, Record]
    failures: Dict[str, Record]

    def last_success(self) -> Optional[Record]:
        return max(self.successes.values(), default=None)

    def last_failure(self) -> Optional[Record]:
        return max(self.failures.values(), default=None)

    def standing_failure(self) -> Optional[Record]:
        """Return the last failure that no success of its kind has followed.

        A self-test counts as every kind.
        """
        standing = [
            failure
            for kind, failure in self.failures.items()
            if not any(
                self.successes[each].time > failure.time
                for each in self.successes.keys() & {kind, SELF_TEST}
            )
        ]
        return max(standing, default=None)

    def is_testing(self) -> bool:
        """Tell whether a self-test has begun and not ended."""
        if not self.called or self.called.operation != SELF_TEST:
            return False
        ended = [*self.successes.values(), *self.failures.values()]
        return all(each.time < self.called.time for each in ended)


def read(root: pathlib.Path) -> Records:
    folder = root / FOLDER
    called = folder / 'called'
    return Records(
        _read(called) if called.exists() else None,
        {path.stem: _read(path) for path in folder.glob('*.ok')},
        {path.stem: _read(path) for path in folder.glob('*.failed')},
    )


def _read(path: pathlib.Path) -> Record:
    # On a full /run the file is empty, and only its time tells anything.
    text = path.read_bytes().decode(errors='replace')
    operation, subject, status, message = f'{text}\n\n\n'.split('\n', 3)
    return Record(
        path.stat().st_mtime, operation, subject, status, message.strip()
    )
