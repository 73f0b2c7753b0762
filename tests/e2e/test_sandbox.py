"""The sandbox keeps to itself, and leaves nothing behind."""

import pathlib
import subprocess
import sys

from tests.e2e import base
from tools.cloud import cgroups
from tools.cloud import sandbox
from tools.cloud import waiting

OWNER = """
import time
from tools.cloud import sandbox
with sandbox.Sandbox() as box:
    box.spawn('sleeper', 'sleep', '600')
    print(box.directory, flush=True)
    time.sleep(600)
"""


class SandboxTest(base.TestCase):
    def test_cgroups_are_private(self):
        one, other = self.make_sandbox(), self.make_sandbox()
        top = one.cgroups.root('cpu').parent

        one.run('mkdir', top / 'mine')

        self.assertTrue((one.cgroups.root('cpu') / 'mine').is_dir())
        self.assertFalse(other.path(top / 'mine').exists())
        self.assertFalse((top / 'mine').exists())

    def test_the_agents_history_is_private(self):
        folder = pathlib.Path('/var/lib/nova-priority')
        existed = folder.exists()
        one, other = self.make_sandbox(), self.make_sandbox()

        one.run('touch', folder / 'mine')

        self.assertFalse(other.path(folder / 'mine').exists())
        self.assertFalse((folder / 'mine').exists())
        self.assertEqual(existed, folder.exists())

    def test_network_is_loopback_only(self):
        links = self.make_sandbox().run('ip', '-brief', 'link', 'show', 'up')

        names = [line.split()[0] for line in links.stdout.splitlines()]
        self.assertEqual(['lo'], names)

    def test_cleans_up_when_its_owner_is_killed(self):
        with subprocess.Popen(
            [sys.executable, '-c', OWNER],
            cwd=sandbox.REPOSITORY,
            stdout=subprocess.PIPE,
            text=True,
        ) as owner:
            try:
                directory = pathlib.Path(owner.stdout.readline().strip())
                traces = [directory, *cgroups.Branch(directory.name).roots]
                self.assertTrue(all(path.exists() for path in traces))
            finally:
                owner.kill()

        # The kernel removes only a cgroup that has no process left.
        waiting.until(
            lambda: not any(path.exists() for path in traces), 'the clean-up'
        )
