"""Ask Prometheus' HTTP API."""

from concurrent import futures
import json
import threading
from typing import Any, Callable, Dict, List, Tuple, TypeVar

import requests

Labels = Dict[str, str]
#: A Unix time and a value.
Point = Tuple[float, float]

_Entry = TypeVar('_Entry')

# Enough for some ten thousand hosts.
_MOST_BYTES = 64 << 20
_USUAL_FIX = 'Check --prometheus, and any password for it in ~/.netrc.'
_FIXES = {
    422: 'The query may be over its limits, such as --query.max-samples.',
    503: 'It may be starting, or the query may be over its --query.timeout.',
}


class PrometheusError(Exception):
    """Prometheus gave no answer that we can act on."""


#: Its name in the first release.
Unusable = PrometheusError


def query(
    url: str, expression: str, timeout: float
) -> List[Tuple[Labels, float]]:
    """Return the series of an instant query, within ``timeout`` seconds."""
    return _ask(url, 'query', {'query': expression}, timeout, _value)


def query_range(
    url: str, expression: str, milliseconds: range, timeout: float
) -> List[Tuple[Labels, List[Point]]]:
    """Return the series of a query at several Unix times."""
    parameters = {
        'query': expression,
        'start': f'{milliseconds[0] / 1000:.3f}',
        'end': f'{milliseconds[-1] / 1000:.3f}',
        'step': f'{milliseconds.step}ms',
    }
    return _ask(url, 'query_range', parameters, timeout, _points)


def _ask(
    url: str,
    path: str,
    parameters: Dict[str, str],
    timeout: float,
    parse: Callable[[Any], _Entry],
) -> List[Tuple[Labels, _Entry]]:
    result: futures.Future[bytes] = futures.Future()

    def download() -> None:
        try:
            result.set_result(_download(url, path, parameters, timeout))
        except Exception as error:
            result.set_exception(error)

    # The timeout of requests is for each read, so a slow trickle would never
    # end. Unlike a pool's thread, this one does not delay the program's exit.
    threading.Thread(target=download, daemon=True).start()
    try:
        body = result.result(timeout)
    except (futures.TimeoutError, requests.Timeout) as error:
        raise _unusable(
            url,
            f'did not answer within {timeout:g} s',
            'Check its health, or raise --timeout.',
        ) from error
    except OSError as error:
        raise _unusable(url, f'cannot be reached: {error}') from error
    try:
        answer = json.loads(body)
        entries = answer['data']['result']
        series = [(_labels(each), parse(each)) for each in entries]
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise _unusable(url, 'did not send the result of a query') from error
    # If hosts were missing from the answer, the fleet could look full.
    # VictoriaMetrics has a field of its own for that.
    warnings = answer.get('warnings') or answer.get('isPartial')
    if warnings:
        raise _unusable(
            url,
            f'warns of a partial answer: {warnings!r:.300}',
            'Check its health.',
        )
    return series


def _download(
    url: str, path: str, parameters: Dict[str, str], timeout: float
) -> bytes:
    with requests.get(
        f'{url.rstrip("/")}/api/v1/{path}',
        params=parameters,
        timeout=timeout,
        stream=True,
    ) as response:
        if not response.ok:
            raise _unusable(
                url,
                f'answered {response.status_code} {response.reason:.100}',
                _FIXES.get(response.status_code, _USUAL_FIX),
            )
        body = bytearray()
        for chunk in response.iter_content(1 << 16):
            body += chunk
            if len(body) > _MOST_BYTES:
                raise _unusable(url, f'sent more than {_MOST_BYTES >> 20} MiB')
    return bytes(body)


def _labels(entry: Any) -> Labels:
    labels = entry['metric']
    if not all(isinstance(value, str) for value in labels.values()):
        raise TypeError('a label is not text')
    return labels


def _value(entry: Any) -> float:
    return float(entry['value'][1])


def _points(entry: Any) -> List[Point]:
    return [(float(when), float(value)) for when, value in entry['values']]


def _unusable(
    url: str, cause: str, fix: str = 'Check --prometheus.'
) -> PrometheusError:
    return PrometheusError(f'Prometheus at {url} {cause}. {fix}')
