import os
import pathlib
import shutil
import subprocess
import sys

import fixtures
import testtools

CHECKOUT = pathlib.Path(__file__).resolve().parents[2]
STARTUP_FILES = ['nova_priority.pth', 'nova_priority.start']


class BuildTest(testtools.TestCase):
    def test_the_start_up_files_can_be_left_out_after_a_build_with_them(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        for name in ['setup.py', *STARTUP_FILES]:
            shutil.copy(str(CHECKOUT / name), str(root))
        (root / 'setup.cfg').write_text('[options]\npy_modules = setup\n')
        (root / 'etc').mkdir()
        (root / 'lib').mkdir()

        for value, wanted in ('', STARTUP_FILES), ('0', []):
            subprocess.check_output(
                [sys.executable, 'setup.py', 'build_py', '--build-lib=lib'],
                cwd=str(root),
                env={**os.environ, 'NOVA_PRIORITY_BUILD_PTH': value},
                stderr=subprocess.STDOUT,
            )
            built = root.glob('lib/nova_priority.*')
            self.assertEqual(wanted, sorted(path.name for path in built))

    def test_both_start_up_files_make_the_same_call(self):
        line, entry_point = (
            (CHECKOUT / name).read_text().strip() for name in STARTUP_FILES
        )
        module, function = entry_point.split(':')
        self.assertEqual(f'import {module}; {module}.{function}()', line)
