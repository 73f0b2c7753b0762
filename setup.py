import os
import pathlib

import setuptools
from setuptools.command import build_py

# From 3.15, Python reads the second in place of the first (PEP 829).
STARTUP_FILES = ('nova_priority.pth', 'nova_priority.start')
# Packagers who use patch mode set this to 0.
SWITCH = 'NOVA_PRIORITY_BUILD_PTH'


class BuildPy(build_py.build_py):
    """Add the files that live outside the package to the wheel."""

    def run(self):
        super().run()
        wanted = os.environ.get(SWITCH) or '1'
        if wanted not in ('0', '1'):
            raise SystemExit(f'{SWITCH} must be 0 or 1, not {wanted!r}.')
        # Python reads them only in the root of site-packages, where
        # data_files cannot put them.
        for name in STARTUP_FILES:
            target = pathlib.Path(self.build_lib, name)
            if wanted == '1':
                self.copy_file(name, self.build_lib)
            elif target.exists():
                # An earlier build has left it there.
                target.unlink()
        self.copy_tree(
            'etc', os.path.join(self.build_lib, 'nova_priority', 'etc')
        )


setuptools.setup(cmdclass={'build_py': BuildPy})
