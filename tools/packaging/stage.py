"""Add the programs, the hook, the units and the man pages to a package's tree.

The library must be installed in that tree already, and be on PYTHONPATH.
"""

import argparse
import configparser
import pathlib
import shutil
import subprocess
import sys
import tempfile
from typing import Dict

from tools.packaging import manpages

_HERE = pathlib.Path(__file__).resolve().parent
_REMOVAL_CHECK = 'usr/libexec/nova-priority/check-removal'

# setuptools' own scripts search all installed packages, while libvirt waits.
_START = """\
#!{python} -IS
import site
import sys

# This comes before /usr/local, where pip may have left another release.
sys.path.append({library!r})
site.main()

"""
_CALL = """\
from {module} import {function}

sys.exit({function}())
"""


def _write(path: pathlib.Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding='utf-8')
    path.chmod(mode)


def _programs() -> Dict[str, str]:
    """Return the code of each program, by its path."""
    setup = configparser.ConfigParser()
    setup.read(str(_HERE.parents[1] / 'setup.cfg'), encoding='utf-8')
    programs = {_REMOVAL_CHECK: (_HERE / 'check_removal.py').read_text()}
    for line in setup['options.entry_points']['console_scripts'].splitlines():
        if line:
            name, target = line.split(' = ')
            module, function = target.split(':')
            programs[f'usr/bin/{name}'] = _CALL.format(
                module=module, function=function
            )
    return programs


def _add_host_files(root: pathlib.Path, unit_dir: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [
                *(sys.executable, str(root / 'usr/bin/nova-priority')),
                *('install', '--root', folder, '--bin-dir', '/usr/bin'),
            ],
            check=True,
        )
        for written, shipped in (
            ('etc/libvirt/hooks', 'etc/libvirt/hooks'),
            ('etc/systemd/system', unit_dir.lstrip('/')),
        ):
            shutil.copytree(f'{folder}/{written}', str(root / shipped))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('root', type=pathlib.Path)
    parser.add_argument('--python', default='/usr/bin/python3')
    parser.add_argument('--library-dir', required=True)
    parser.add_argument('--unit-dir', required=True)
    args = parser.parse_args()
    start = _START.format(python=args.python, library=args.library_dir)
    for path, code in _programs().items():
        _write(args.root / path, start + code, 0o755)
    _add_host_files(args.root, args.unit_dir)
    section = manpages.SECTION
    for name, page in manpages.pages().items():
        path = f'usr/share/man/man{section}/{name}.{section}'
        _write(args.root / path, page, 0o644)


if __name__ == '__main__':
    main()
