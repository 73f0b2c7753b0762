"""The file in which the agent keeps the accounts that ``report`` reads."""

import pathlib

from nova_priority.host import series

DAYS = 35
# The host has some ten series, and each project that borrows has one.
_MOST_SERIES = 1000


def store(root: pathlib.Path) -> series.Store:
    return series.Store(root, 'accounts', DAYS, _MOST_SERIES)
