"""Run the tests on a host, and sum up what happened."""

import subprocess
import time
from typing import Iterator, NamedTuple, Sequence

from tools.nested import image as nested_image
from tools.nested import payload
from tools.nested import vm


class Summary(NamedTuple):
    host: str
    seconds: float
    report: payload.Report
    #: Why the tests did not run to their end, if they did not.
    error: str = ''

    @property
    def passed(self) -> bool:
        ran, failed, skipped = self.report
        return ran > len(skipped) and not (failed or self.error)

    def lines(self) -> Iterator[str]:
        ran, failed, skipped = self.report
        yield (
            f'{self.host}: {"passed" if self.passed else "FAILED"} in '
            f'{self.seconds / 60:.0f} min. {ran} tests, {len(failed)} failed, '
            f'{len(skipped)} skipped.'
        )
        if self.error:
            yield f'  {self.error}'
        yield from (f'  failed: {name}' for name in failed)
        for name, reason in skipped.items():
            yield f'  skipped: {name}: {reason}'


def test(
    image: nested_image.Image,
    patterns: Sequence[str],
    timeout: float,
    host: vm.Host,
) -> Summary:
    """Boot a host, and run the tests on it."""
    began, report, problem = time.monotonic(), payload.Report(), ''
    print(f'{host}: booting. This takes a minute or more.', flush=True)
    try:
        with vm.boot(image, host) as machine:
            payload.install(image, machine)
            report = payload.run_tests(machine, patterns, timeout)
    except (SystemExit, subprocess.SubprocessError) as error:
        print(f'{host}: {error}', flush=True)
        problem = str(error).splitlines()[-1]
    return Summary(str(host), time.monotonic() - began, report, problem)
