"""Run tests/nested, inside the VM, and write down how each test ended.

The arguments are the report's path, and patterns as for ``unittest -k``.
"""

import json
import pathlib
import sys
import time
from typing import Any
import unittest


class _Result(unittest.TextTestResult):
    """It prints a line for each test, with its time."""

    def startTest(self, test: unittest.TestCase) -> None:
        super().startTest(test)
        self._began = time.monotonic()
        self._before = len(self.errors + self.failures), len(self.skipped)

    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        failed, skipped = self._before
        if len(self.errors + self.failures) > failed:
            word = 'FAILED'
        else:
            word = 'skipped' if len(self.skipped) > skipped else 'ok'
        print(f'{word:7} {time.monotonic() - self._began:4.0f} s  {test.id()}')


def main(report: str, *patterns: str) -> None:
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f'*{each}*' for each in patterns] or None
    lines: Any = _Result
    runner = unittest.TextTestRunner(verbosity=0, resultclass=lines)
    result = runner.run(loader.discover('tests/nested', top_level_dir='.'))
    failed = {test.id() for test, _ in result.errors + result.failures}
    content = {
        'ran': result.testsRun,
        'failed': sorted(failed),
        'skipped': {test.id(): reason for test, reason in result.skipped},
    }
    pathlib.Path(report).write_text(json.dumps(content))


if __name__ == '__main__':
    main(*sys.argv[1:])
