"""How the nested tests' results are judged. No VM boots here."""

import json
import pathlib
import subprocess
import sys

import fixtures
import testtools

from tools.nested import hosts
from tools.nested import inside
from tools.nested import payload
from tools.nested import vm

SAMPLE = """\
import testtools
class Test(testtools.TestCase):
    def test_good(self): pass
    def test_bad(self): self.fail()
    def test_absent(self): self.skipTest('It needs swap')
"""


class ResultTest(testtools.TestCase):
    def summary(self, *patterns):
        top = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        (top / 'tests/nested').mkdir(parents=True)
        for name in ('tests', 'tests/nested'):
            (top / name / '__init__.py').touch()
        (top / 'tests/nested/test_x.py').write_text(SAMPLE)
        subprocess.run(
            [sys.executable, inside.__file__, 'report', *patterns],
            cwd=top,
            capture_output=True,
            check=True,
        )
        report = payload.Report(**json.loads((top / 'report').read_text()))
        return hosts.Summary('host', 60, report)

    def test_summary_names_failures_and_the_reason_for_a_skip(self):
        self.assertEqual(
            [
                'host: FAILED in 1 min. 3 tests, 1 failed, 1 skipped.',
                '  failed: tests.nested.test_x.Test.test_bad',
                '  skipped: tests.nested.test_x.Test.test_absent: It needs '
                'swap',
            ],
            list(self.summary().lines()),
        )

    def test_host_passes_only_if_a_test_ran(self):
        self.assertTrue(self.summary('good', 'absent').passed)
        self.assertFalse(self.summary('absent').passed)
        self.assertFalse(self.summary('misspelt').passed)

    def test_host_that_did_not_boot_as_asked_fails(self):
        # A sleeping process stands in for QEMU, and this text for the VM.
        self.patch(vm, '_command', lambda *args: ['sleep', '60'])
        said = '6.1.0-9-amd64\ncgroup2 /a cgroup2 rw\ncgroup /b cgroup rw\n'
        answer = subprocess.CompletedProcess([], 0, said)
        self.patch(vm.Machine, 'run', lambda *args, **options: answer)
        image = hosts.nested_image.Image(pathlib.Path('none'))
        self.useFixture(fixtures.MockPatch('builtins.print'))
        for host in (vm.Host('6.1', 'v1'), vm.Host('6.12', 'hybrid')):
            summary = hosts.test(image, (), 1, host)
            self.assertFalse(summary.passed)
            self.assertEqual(
                'The VM booted with Linux 6.1, cgroup hybrid.', summary.error
            )
