"""Reads the CSV of a history file into names, sizes and rows."""

import array
import csv
import io
import itertools
import math
import re
from typing import Dict, Iterator, List, NamedTuple, Sequence, TextIO, Tuple

from nova_priority import cpus
from nova_priority.forecast import amounts
from nova_priority.forecast import times

MAX_BYTES = 250 * 10**6
MAX_VMS = 5000
MAX_ROWS = 10**6
MAX_CELLS = 50 * 10**6

_DELIMITERS = ',;\t|'
_TIME_NAMES = ('time', 'timestamp')
_SIZES_NAME = 'vcpus'
# A title and notes may come before the header.
_HEADER_LINES = 50
# A spreadsheet writes #N/A, #DIV/0! or #### in a cell, which is no comment.
_COMMENT = re.compile(r'#(?!#*[,;\t|]|N/A|[\w/]+[!?])', re.IGNORECASE)


class InvalidHistory(ValueError):
    """The file as a whole cannot be used."""


class Row(NamedTuple):
    line: int
    #: Unix seconds.
    time: float
    #: The CPUs that each VM used, or ``amounts.GAP``.
    use: Sequence[float]


class Table(NamedTuple):
    names: List[str]
    #: The vCPUs of the VMs for which the file gives them.
    sizes: Dict[str, int]
    rows: List[Row]


class _Header(NamedTuple):
    line: int
    delimiter: str
    time_column: int
    #: The VM of each column that has one.
    names: Dict[int, str]


def parse(content: bytes) -> Table:
    """:raises InvalidHistory, BadLine: naming the cause and the fix."""
    if len(content) > MAX_BYTES:
        raise _too_large(f'{MAX_BYTES // 10**6} MB')
    # Only a VM's name or a note can hold a byte that is not ASCII.
    text = io.TextIOWrapper(
        io.BytesIO(content), encoding='utf-8-sig', errors='replace'
    )
    header = _find_header(text)
    names = list(header.names.values())
    numbers = amounts.Reader(header.delimiter)
    sizes: Dict[str, int] = {}
    stamps, uses = [], []
    for line, label, cells in _records(text, header):
        values = numbers.read(line, cells)
        if label.lower() == _SIZES_NAME:
            _add_sizes(sizes, line, dict(zip(names, values)))
            continue
        stamps.append((line, label))
        uses.append(array.array('d', values))
        if len(uses) > MAX_ROWS or len(uses) * len(names) > MAX_CELLS:
            raise _too_large(f'{MAX_ROWS:,} rows or {MAX_CELLS:,} cells')
    numbers.finish()
    seconds = times.parse(stamps) if stamps else []
    rows = [
        Row(line, time, use)
        for (line, _), time, use in zip(stamps, seconds, uses)
    ]
    return Table(names, sizes, rows)


def _too_large(limit: str) -> InvalidHistory:
    return InvalidHistory(
        f'it has more than {limit}. Give two weeks of one host, with a row '
        'for every five minutes.'
    )


def _split(lines: Iterator[str], delimiter: str) -> Iterator[List[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_header(text: TextIO) -> _Header:
    for line, content in enumerate(itertools.islice(text, _HEADER_LINES), 1):
        if '\0' in content:
            raise InvalidHistory('it is not UTF-8 text. Save it as CSV UTF-8.')
        if _COMMENT.match(content):
            continue
        for delimiter in _DELIMITERS:
            try:
                (cells,) = _split(iter([content]), delimiter)
            except csv.Error:
                continue
            cells = [cell.strip() for cell in cells]
            if len(cells) > 1 and cells[0].lower() == _SIZES_NAME:
                raise times.BadLine(
                    line, cells[0], 'is above the header. Move it below.'
                )
            found = [
                column
                for column, cell in enumerate(cells)
                if cell.lower() in _TIME_NAMES
            ]
            if found and sum(map(bool, cells)) > 1:
                return _header(line, delimiter, cells, found)
    raise InvalidHistory(
        f'its first {_HEADER_LINES} lines have no header. Line 1 should be '
        "'time' and a name for each VM, such as 'time,web,db'."
    )


def _header(
    line: int, delimiter: str, cells: List[str], time_columns: List[int]
) -> _Header:
    if len(cells) > MAX_VMS + 1:
        raise _too_large(f'{MAX_VMS} VMs')
    names: Dict[int, str] = {}
    for column, name in enumerate(cells):
        if column in time_columns[1:] or name in names.values():
            raise times.BadLine(
                line,
                name,
                'heads two columns. Give one column of times, and one for '
                'each VM under a name of its own.',
            )
        if name and column not in time_columns:
            names[column] = name
    return _Header(line, delimiter, time_columns[0], names)


def _records(
    text: TextIO, header: _Header
) -> Iterator[Tuple[int, str, List[str]]]:
    """Yield each row's line, its cell under 'time' and those of the VMs."""
    width = max(header.time_column, *header.names) + 1
    # A column before the times that has no name holds the rows' numbers.
    unnamed = set(range(header.time_column + 1, width)) - set(header.names)
    for line, content in enumerate(text, header.line + 1):
        if _COMMENT.match(content):
            continue
        try:
            (cells,) = _split(iter([content]), header.delimiter)
        except csv.Error as error:
            raise times.BadLine(
                line, content, f'is not CSV: {error}. Export the file again.'
            ) from None
        if not any(map(str.strip, cells)):
            continue
        # Spreadsheets may leave out a row's last cells if they are empty.
        cells += [''] * (width - len(cells))
        for column in itertools.chain(unnamed, range(width, len(cells))):
            if cells[column].strip():
                raise times.BadLine(
                    line,
                    cells[column],
                    'is in a column that has no name. Name the VM in the '
                    'header, or write decimals with a point.',
                )
        label = cells[header.time_column].strip()
        yield line, label, [cells[column] for column in header.names]


def _add_sizes(
    sizes: Dict[str, int], line: int, given: Dict[str, float]
) -> None:
    for name, size in given.items():
        if math.isnan(size):
            continue
        if not (size.is_integer() and 1 <= size <= cpus.MAX_CPU):
            raise times.BadLine(
                line,
                f'{size:g}',
                f'is not a count of vCPUs. Give {name!r} a whole number from '
                f'1 to {cpus.MAX_CPU}.',
            )
        if sizes.setdefault(name, int(size)) != size:
            raise times.BadLine(
                line,
                f'{size:g}',
                f'is a second size for {name!r}. Keep one {_SIZES_NAME} row.',
            )
