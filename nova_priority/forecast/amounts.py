"""The numbers of CPUs in a history file."""

import contextlib
import math
import re
from typing import List, Optional, Sequence

from nova_priority.forecast import times

#: What stands for a cell without a sample.
GAP = math.nan

_NO_SAMPLE = frozenset(
    ('', '-', 'nan', 'null', 'none', 'undefined', 'na', 'n/a', '#n/a')
)
_NUMBER = re.compile(r'[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?')
_MAYBE_THOUSANDS = re.compile(r'\+?[1-9]\d{0,2},\d{3}')


class Reader:
    """Reads one file's numbers, and so learns what a comma means there."""

    def __init__(self, delimiter: str) -> None:
        self._expects_points = delimiter == ','
        self._has_decimal_comma = False
        self._doubt: Optional[times.BadLine] = None

    def read(self, line: int, cells: Sequence[str]) -> List[float]:
        """:raises BadLine: for the first cell that is no amount."""
        text = ''.join(cells)
        self._expects_points |= '.' in text
        # Most rows need no closer look, which takes much longer.
        with contextlib.suppress(ValueError):
            row = [float(cell or GAP) for cell in cells]
            is_odd = '_' in text or math.inf in row
            if not (is_odd or any(each < 0 for each in row)):
                return row
        return [self._read_cell(line, cell.strip()) for cell in cells]

    def finish(self) -> None:
        """:raises BadLine: if a comma may have marked thousands."""
        if self._doubt and self._expects_points:
            if not self._has_decimal_comma:
                raise self._doubt

    def _read_cell(self, line: int, cell: str) -> float:
        text = cell.lower()
        if text in _NO_SAMPLE:
            return GAP
        number = math.nan
        if _NUMBER.fullmatch(text):
            number = float(text.replace(',', '.'))
        if not 0 <= number < math.inf:
            raise times.BadLine(
                line,
                cell,
                'is not a number of CPUs. Write 0 or more without a unit, '
                'such as 1.5, or nothing if there is no sample. Remove any '
                "column that is not a VM's.",
            )
        if _MAYBE_THOUSANDS.fullmatch(text):
            self._doubt = self._doubt or times.BadLine(
                line,
                cell,
                'has a comma that may mark decimals or thousands. Write '
                'decimals with a point, and thousands without a mark.',
            )
        elif ',' in text:
            self._has_decimal_comma = True
        return number
