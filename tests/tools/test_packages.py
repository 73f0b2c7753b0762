"""What goes into the packages. tests/packages builds and installs them."""

import pathlib
import subprocess
import sys

import fixtures
import testtools

from nova_priority import installation
from tools.packaging import manpages

CHECKOUT = pathlib.Path(__file__).resolve().parents[2]
SCRIPTLETS = CHECKOUT / 'tools/packaging/scriptlets'
_REQUESTS = (r'\&', r'\:', r'\fB', r'\fI', r'\fP')


class StageTest(testtools.TestCase):
    def test_the_tree_has_what_install_writes_and_programs_that_run(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        subprocess.check_output(
            [
                *(sys.executable, '-m', 'tools.packaging.stage', root),
                *('--python', sys.executable, '--library-dir', CHECKOUT),
                *('--unit-dir', '/lib/systemd/system'),
            ],
            cwd=CHECKOUT,
            stderr=subprocess.STDOUT,
        )
        for step in installation.plan_install(root / 'none', '/usr/bin', []):
            name = str(step.path.relative_to(root / 'none'))
            shipped = root / name.replace('etc/systemd', 'lib/systemd')
            self.assertEqual(step.content, shipped.read_bytes())

        # The scripts must tell an edited hook as the command does.
        hook = root / 'etc' / installation.HOOK
        script = '. "$0"; is_unedited "$1"'
        command = ['sh', '-c', script, SCRIPTLETS / 'host.sh', hook]
        self.assertEqual(0, subprocess.call(command))
        hook.write_text(hook.read_text().replace('HOOK=', 'HOOK=/opt'))
        self.assertEqual(1, subprocess.call(command))

        programs = sorted(path.name for path in root.glob('usr/bin/*'))
        pages = root.glob('usr/share/man/man8/*')
        self.assertEqual(programs, sorted(path.stem for path in pages))
        self.assertIn(
            'usage: nova-priority-hook',
            subprocess.check_output(
                [root / 'usr/bin/nova-priority-hook', '--help'], text=True
            ),
        )

    def test_a_man_page_has_each_option_with_its_meaning(self):
        page = manpages.pages()['nova-priority'].replace(r'\-', '-')
        for request in _REQUESTS:
            page = page.replace(request, '')
        section = page.partition('.SS install\n')[2].partition('.SS ')[0]
        self.assertIn(
            '.TP\n--root DIR\nWrite below this folder, which stands for /.\n',
            section,
        )
        self.assertIn('.EX\nnova-priority install\n', section)

    def test_rpm_finds_no_macro_in_the_scriptlets(self):
        for name in 'host.sh', 'library.sh':
            self.assertNotIn('%', (SCRIPTLETS / name).read_text())
