"""Say what a service's interpreter sees. ``testimony`` runs this text there.

That interpreter may have an older release of this package, or none. So this
uses only what release 1.0.0 had, and only once it has found that.
"""

import sys

if __name__ == '__main__' and sys.path[0] == '':
    # Python gives a service its script's folder, not the current one.
    del sys.path[0]

import argparse
import glob
import importlib
import importlib.util
import itertools
import json
import os
from typing import Any, Dict, Iterable, List


def overrides() -> Dict[str, Any]:
    found = importlib.util.find_spec('nova_priority')
    # An uninstall can leave an empty folder, which Python takes for a package.
    if found is None or not found.has_location:
        return {'package': None}
    package = importlib.import_module('nova_priority')
    folder = os.path.dirname(package.__file__ or '')
    inspection = importlib.import_module('nova_priority.overrides.inspection')
    report = inspection.inspect()
    files = [
        os.path.join(parent, name)
        for parent, _, names in os.walk(folder)
        for name in names
        if name.endswith('.py')
    ]
    files.append(f'{folder}.pth')
    if report and 'patch' in report.modes:
        seams = importlib.import_module('nova_priority.overrides.seams')
        files += [
            sys.modules[name].__file__ or ''
            for name in seams.MODULES
            if name in sys.modules
        ]
    return {
        'package': folder,
        'version': getattr(package, '__version__', '1.0.0'),
        # Package managers set a file's mtime to the time of its build.
        'installed': max(
            os.stat(path).st_ctime for path in files if os.path.exists(path)
        ),
        'report': report,
        'ahead': _folders_ahead(os.path.dirname(folder)),
    }


def _folders_ahead(own: str) -> Dict[str, float]:
    """Return when each folder changed where pip could hide the package."""
    return change_times(
        path
        for path in itertools.takewhile(lambda each: each != own, sys.path)
        # The distribution's own folders change with each of its updates.
        if path.endswith('-packages') and not path.startswith('/usr/lib')
    )


def change_times(paths: Iterable[str]) -> Dict[str, float]:
    """Return when each path that exists last changed, in Unix seconds."""
    stats = {path: os.stat(path) for path in paths if os.path.exists(path)}
    # A file that was moved or copied into place may keep an old mtime.
    return {path: max(s.st_mtime, s.st_ctime) for path, s in stats.items()}


def configuration(argv: List[str], options: List[List[str]]) -> Dict[str, Any]:
    """Read some options as text, from where the service's arguments say."""
    from oslo_config import cfg

    parser = argparse.ArgumentParser(add_help=False)
    parser.set_defaults(paths=[])
    for flag in '--config-file', '--config-dir':
        parser.add_argument(
            flag, action='append', dest='paths', type=f'{flag}={{}}'.format
        )
    conf = cfg.ConfigOpts()
    for group, name in options:
        conf.register_opt(
            cfg.StrOpt(name), None if group == 'DEFAULT' else group
        )
    try:
        conf(
            parser.parse_known_args(argv[1:])[0].paths,
            project='nova',
            prog=os.path.basename(argv[0]),
        )
        values = [
            (conf if group == 'DEFAULT' else conf[group])[name]
            for group, name in options
        ]
    except (cfg.Error, OSError, ValueError) as error:
        return {'unreadable': str(error)}
    folders = conf.config_dirs or conf.default_config_dirs
    files = [*conf.config_file, *folders]
    in_folders = [
        path
        for folder in folders
        for path in glob.glob(f'{glob.escape(folder)}/*.conf')
    ]
    changed = change_times([*in_folders, *files])
    return {'files': files, 'values': values, 'changed': changed}


if __name__ == '__main__':
    # Nova comes first, because it may patch the standard library.
    answer = overrides()
    answer.update(configuration(**json.loads(sys.argv[1])))
    print(f'\n{json.dumps(answer)}')
