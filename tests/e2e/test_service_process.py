"""Running Python as a service would: real users, cgroups and namespaces."""

import json
import os
import pathlib
import subprocess
import time
import uuid

import fixtures

from nova_priority.host import service_process
from nova_priority.host import writer
from tests.e2e import base
from tools.cloud import waiting

# Other tests look for nova-compute, and must not find this one.
NAME = 'nova-scheduler'
PYTHON = '/usr/bin/python3'
NOBODY = 65534

# It has a file that only its own mount namespace shows.
START = """\
echo $$ > "$1/cgroup.procs"
mount -t tmpfs tmpfs private
echo mine > private/file
shift
exec "$@"
"""
DESCRIBE = """\
import json, os, sys
print(json.dumps({
    'ids': [*os.getresuid(), *os.getresgid(), *os.getgroups()],
    'status': open('/proc/self/status').read(),
    'no_user_site': sys.flags.no_user_site,
    'secret': os.environ['SECRET'],
    'file': open('private/file').read(),
    'arguments': sys.argv[1:],
}))
"""


class TestServiceProcess(base.TestCase):
    PROGRAMS = (PYTHON, 'nsenter', 'setpriv')

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.folder.chmod(0o755)
        (self.folder / 'private').mkdir()
        (self.folder / NAME).write_text('import time; time.sleep(600)')

    def start(self, cgroup, uid=NOBODY):
        top = pathlib.Path('/sys/fs/cgroup')
        path = (
            top / 'systemd' if (top / 'systemd').exists() else top
        ) / cgroup
        path.mkdir()
        self.addCleanup(path.rmdir)
        child = subprocess.Popen(
            ['unshare', '--mount', 'sh', '-ec', START, 'sh', path]
            + ['setpriv', f'--reuid={uid}', f'--regid={uid}', '--clear-groups']
            + [PYTHON, '-s', self.folder / NAME, '--debug'],
            cwd=self.folder,
            env={'PATH': os.defpath, 'SECRET': 'a=b c'},
        )
        self.addCleanup(child.wait)
        self.addCleanup(child.kill)

        def found():
            processes = service_process.find(NAME, pathlib.Path('/'))
            return [each for each in processes if each.pid == child.pid]

        return waiting.until(found, 'the process')[0]

    def start_in_container(self, uid=NOBODY):
        return self.start(f'docker-{uuid.uuid4().hex * 2}.scope', uid)

    def test_it_runs_as_the_service_does_and_cannot_gain_rights(self):
        before = time.time()
        process = self.start_in_container()
        self.assertTrue(before - 1 < process.started < time.time() + 1)
        self.assertEqual((str(self.folder / NAME), '--debug'), process.argv)

        seen = json.loads(service_process.run_python(process, DESCRIBE, '$x'))

        status = seen.pop('status')
        self.assertIn('NoNewPrivs:\t1', status)
        self.assertIn('CapEff:\t0000000000000000', status)
        self.assertEqual(
            {
                'ids': [NOBODY] * 6,
                'no_user_site': 1,
                'secret': 'a=b c',
                'file': 'mine\n',
                'arguments': ['$x'],
            },
            seen,
        )
        error = self.assertRaises(
            writer.HostError, service_process.run_python, process, 'import xx'
        )
        self.assertIn("No module named 'xx'", str(error))

    def test_nothing_runs_as_root(self):
        process = self.start_in_container(uid=0)
        self.assertRaises(
            writer.HostError, service_process.run_python, process, 'pass'
        )

    def test_an_interpreter_that_hangs_is_ended(self):
        process = self.start_in_container()
        self.patch(service_process, '_TIMEOUT_SECONDS', 0.5)
        mark = uuid.uuid4().hex
        error = self.assertRaises(
            writer.HostError,
            service_process.run_python,
            *(process, 'import time; time.sleep(600)', mark),
        )
        self.assertIn('no answer', str(error))
        waiting.until(
            lambda: subprocess.call(['pgrep', '-f', mark]) == 1, 'its end'
        )
