"""What ``check`` learns from an interpreter that has real Nova."""

import os
import pathlib
import subprocess
import sys

import fixtures
import testtools

import nova_priority
from nova_priority.checks import testimony
from nova_priority.host import service_process
from nova_priority.overrides import inspection


class WitnessTest(testtools.TestCase):
    def test_overrides_and_configuration(self):
        folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        (folder / 'a.conf').write_text(
            '[compute]\ncpu_dedicated_set = 0\ncpu_shared_set = 1'
        )
        (folder / 'b.conf').write_text('[compute]\ncpu_shared_set = 2')
        # The service would not import this, so neither may the witness.
        (folder / 'json.py').write_text('raise SystemExit(1)')
        # Only a copy in the first of these could have hidden ours.
        before, after = folder / 'a-packages', folder / 'b-packages'
        before.mkdir()
        after.mkdir()
        ours = pathlib.Path(nova_priority.__file__).parents[1]
        # A patched Nova is on that path.
        given = os.environ.get('PYTHONPATH', ours)
        path = os.pathsep.join(map(str, [before, given, ours, after]))
        self.useFixture(fixtures.EnvironmentVariable('PYTHONPATH', path))

        def run(process, source, *arguments):
            """tests/e2e has the change of user, which needs root."""
            return subprocess.check_output(
                [sys.executable, '-c', source, *arguments], cwd=str(folder)
            ).decode()

        self.patch(service_process, 'run_python', run)
        argv = '--config-dir . --log-file x --config-file=a.conf --nodebug'
        answer = testimony.take(
            service_process.Process(
                *(1, 'unit', (), ('nova-compute', *argv.split())),
                *(1, 1, 0, folder),
            )
        )

        self.assertEqual(inspection.inspect(), answer.report)
        self.assertNotEqual([], answer.report.modes)
        self.assertEqual(nova_priority.__version__, answer.version)
        self.assertEqual(['0', '1', None], answer.values[:3])
        self.assertEqual({str(before): before.stat().st_ctime}, answer.ahead)
        self.assertGreaterEqual(
            answer.installed,
            pathlib.Path(answer.package, 'autoload.py').stat().st_ctime,
        )
