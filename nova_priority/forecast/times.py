"""The times of a history file, as exports and spreadsheets spell them."""

import datetime
import re
from typing import List, NamedTuple, Optional, Sequence, Tuple

_FIX = 'Write Unix seconds, or ISO 8601 such as 2024-03-01T12:05:00Z.'
_NUMBER = re.compile(r'\d+([.,]\d*)?(e\+?\d\d?)?', re.IGNORECASE)
_MOMENT = re.compile(
    r"""
    (?: (?P<year>\d{4}) [-/.] (?P<month>\d\d?) [-/.] (?P<day>\d\d?)
      | (?P<compact>\d{8}) (?=T)
      | (?P<one>\d\d?) (?P<mark>[-/.]) (?P<other>\d\d?) [-/.] (?P<last>\d{4})
    )
    (?: (?:T|,?\s+) (?P<hour>\d\d?) :? (?P<minute>\d\d)
        (?: :? (?P<second>\d\d (?:[.,]\d+)?) )?
        (?: \s* (?P<half>[AP])M )?
        \s* (?P<zone> Z | UTC | GMT | [-+]\d\d (?: :?[0-5]\d )? )?
        (?: (?<=[-+]\d{4}) \s [A-Z]{3,5} )?
    )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
# In any unit, Unix times from 2001 to 2128 do not overlap with another's.
_EARLIEST, _LATEST = 1e9, 5e9
_UNITS = (1e3, 1e6, 1e9)
# A spreadsheet's own numbers for the days from 1954 to 2119.
_SERIAL_DAYS = range(20000, 80000)


class BadLine(ValueError):
    """Something in a line cannot be read, or could mean two things."""

    def __init__(self, line: int, value: str, problem: str) -> None:
        shown = value if len(value) <= 40 else f'{value[:40]}...'
        super().__init__(f'line {line}: {shown!r} {problem}')


class _Time(NamedTuple):
    #: Unix seconds, or None if a date such as 01/02 cannot be read that way.
    day_first: Optional[float]
    month_first: Optional[float]
    has_zone: bool = True


def parse(cells: Sequence[Tuple[int, str]]) -> List[float]:
    """Return the Unix time of each cell, which comes with its line.

    Times without a zone are read as UTC. Only their distances matter.

    :raises BadLine: also if the cells taken together are ambiguous.
    """
    times = [_parse(line, text) for line, text in cells]
    for (line, text), each in zip(cells, times):
        if each.has_zone != times[0].has_zone:
            raise BadLine(
                line,
                text,
                f'has {"a" if each.has_zone else "no"} time zone, unlike line '
                f'{cells[0][0]}. Give every time a zone, or none.',
            )
    readings = {
        tuple(each for each in order if each is not None)
        for order in list(zip(*times))[:2]
        if None not in order
    }
    if len(readings) != 1:
        line, text = next(
            cell
            for cell, each in zip(cells, times)
            if each.day_first != each.month_first
        )
        raise BadLine(
            line,
            text,
            f'is in a file that mixes up days and months. {_FIX}'
            if not readings
            else f'may have the day or the month first. {_FIX}',
        )
    seconds = list(readings.pop())
    if all(int(each) in _SERIAL_DAYS for each in seconds):
        raise BadLine(*cells[0], f"looks like a spreadsheet's day. {_FIX}")
    return seconds


def _parse(line: int, text: str) -> _Time:
    try:
        found = _of_number(text) if _NUMBER.fullmatch(text) else _of_date(text)
    except ValueError:
        found = _Time(None, None)
    if found.day_first is None and found.month_first is None:
        raise BadLine(line, text, f'is not a time. {_FIX}')
    return found


def _of_number(text: str) -> _Time:
    number = float(text.replace(',', '.'))
    for unit in _UNITS:
        if _EARLIEST <= number / unit < _LATEST:
            number /= unit
    if number >= _LATEST:
        raise ValueError(text)
    return _Time(number, number)


def _of_date(text: str) -> _Time:
    found = _MOMENT.fullmatch(text)
    if not found:
        raise ValueError(text)
    hour = int(found['hour'] or 0)
    if found['half']:
        if not 1 <= hour <= 12:
            raise ValueError(text)
        hour = hour % 12 + (12 if found['half'] in 'pP' else 0)
    clock = datetime.time(hour, int(found['minute'] or 0))
    second = float((found['second'] or '0').replace(',', '.'))
    if second >= 61:
        raise ValueError(text)
    zone = _zone(found['zone'] or 'Z')

    def on(*date: str) -> Optional[float]:
        try:
            day = datetime.date(*map(int, date))
        except ValueError:
            return None
        return datetime.datetime.combine(day, clock, zone).timestamp() + second

    if found['last']:
        year, one, other = found.group('last', 'one', 'other')
        day_first = on(year, other, one)
        # Nobody who writes a date with dots puts the month first.
        month_first = (
            day_first if found['mark'] == '.' else on(year, one, other)
        )
    elif found['compact']:
        day_first = month_first = on(text[:4], text[4:6], text[6:8])
    else:
        day_first = month_first = on(*found.group('year', 'month', 'day'))
    return _Time(day_first, month_first, bool(found['zone']))


def _zone(text: str) -> datetime.timezone:
    if text[0] not in '+-':
        return datetime.timezone.utc
    digits = text[1:].replace(':', '')
    offset = datetime.timedelta(
        hours=int(digits[:2]), minutes=int(digits[2:] or 0)
    )
    return datetime.timezone(-offset if text[0] == '-' else offset)
