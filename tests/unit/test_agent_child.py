import functools
import pathlib
import subprocess

import fixtures
import testtools

from nova_priority.agent import guard
from nova_priority.agent.forecast import launcher
from nova_priority.agent.forecast import worker


class OtherReleaseTest(testtools.TestCase):
    """A new Python would find another copy of the package before ours."""

    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        other = self.root / 'local/nova_priority'
        other.mkdir(parents=True)
        (other / '__init__.py').touch()
        self.useFixture(
            fixtures.EnvironmentVariable('PYTHONPATH', str(other.parent))
        )

    def test_the_forecast_is_ours(self):
        job = launcher.start(self.root, worker.Request(8, {}, 1, [], []))
        self.assertEqual((8, ()), job.result())

    def test_the_guard_is_ours(self):
        piped = functools.partial(subprocess.Popen, stderr=subprocess.PIPE)
        self.patch(subprocess, 'Popen', piped)
        watcher = guard.Guard(self.root)
        watcher.beat()
        # This closes the pipe, so the guard takes the agent for dead.
        _, log = watcher._process.communicate()
        self.assertIn(b'The agent has died', log)
