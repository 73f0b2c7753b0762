"""Stores the accounts on a thread, so that no cycle waits for the disk."""

import atexit
import collections
import threading
from typing import Deque, Mapping, Optional, Tuple

from nova_priority.agent.accounts import totals
from nova_priority.host import series

# While the file cannot be written, we hold this many steps for it.
_MOST_WAITING = series.STEPS_PER_DAY
_EXIT_WAIT_SECONDS = 5


class Journal:
    def __init__(self, store: series.Store) -> None:
        #: Why the last write failed, if it did. The next ``add`` tries again.
        self.error: Optional[str] = None
        self._store = store
        self._waiting: Deque[Tuple[int, Mapping[str, float]]]
        self._waiting = collections.deque(maxlen=_MOST_WAITING)
        self._lock = threading.Lock()
        self._at_rest = threading.Event()
        self._at_rest.set()
        atexit.register(self.wait)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Add to a step's series, and return at once."""
        with self._lock:
            self._waiting.append((step, values))
            if self._at_rest.is_set():
                # Any other thread would hold up our exit if the disk hangs.
                threading.Thread(target=self._drain, daemon=True).start()
                self._at_rest.clear()

    def wait(self, seconds: float = _EXIT_WAIT_SECONDS) -> bool:
        """Wait for the writes to end, and tell whether they have."""
        return self._at_rest.wait(seconds)

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._at_rest.set()
                    return
                entry = self._waiting.popleft()
            try:
                self._write(*entry)
            except Exception as error:
                with self._lock:
                    if len(self._waiting) < _MOST_WAITING:
                        self._waiting.appendleft(entry)
                    self.error = str(error)
                    self._at_rest.set()
                return
            self.error = None

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        # After a restart, or if the clock goes back, the step has values.
        try:
            stored = self._store.read(range(step, step + 1))
        except series.Damaged as error:
            self._store.set_aside(error)
            stored = {}
        earlier = {name: value or 0.0 for name, (value,) in stored.items()}
        self._store.add({step: totals.merge(earlier, values)})
