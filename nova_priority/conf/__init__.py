"""Our options, and reading ``nova.conf`` without Nova.

Each module of this package may define ``OPTS``, our own options by group, and
``NOVA_OPTS``, copies of the options of Nova that we read.
"""

import difflib
import glob
import importlib
import os
import pkgutil
import re
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from oslo_config import cfg

from nova_priority.conf import references

#: Lists files and folders to read in place of Nova's usual ones, as PATH does.
PATHS_VARIABLE = 'NOVA_PRIORITY_CONFIG'

Groups = List[Tuple[str, List[cfg.Opt]]]


class InvalidConfig(ValueError):
    """The configuration cannot be read, or an option has a bad value."""


def cause(error: object) -> str:
    """Return an error of oslo.config's, less any line that it quotes.

    That line may hold a password, and our messages reach logs.
    """
    return re.sub(r"""(?s)(: at .+?:\d+, .+?): ['"].*""", r'\1.', str(error))


def _collect(attribute: str) -> Groups:
    groups: Dict[str, List[cfg.Opt]] = {}
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f'{__name__}.{found.name}')
        for group, opts in getattr(module, attribute, {}).items():
            groups.setdefault(group, []).extend(opts)
    return sorted(groups.items())


def list_opts() -> Groups:
    """Return our options, for oslo-config-generator."""
    return _collect('OPTS')


def create() -> cfg.ConfigOpts:
    """Return an unread configuration that knows every option we use."""
    conf = cfg.ConfigOpts()
    for group, opts in list_opts() + _collect('NOVA_OPTS'):
        conf.register_opts(opts, group=None if group == 'DEFAULT' else group)
    references.set_defaults(conf)
    return conf


def default_args() -> List[str]:
    """Return the oslo.config arguments for NOVA_PRIORITY_CONFIG."""
    return args_for(os.environ.get(PATHS_VARIABLE, '').split(os.pathsep))


def args_for(paths: Sequence[str]) -> List[str]:
    """Return the oslo.config arguments that name these files and folders."""
    return [
        f'--config-{"dir" if os.path.isdir(path) else "file"}={path}'
        for path in paths
        if path
    ]


def _usual(root: str, suffix: str) -> List[str]:
    """Find nova-compute's files or folders, whatever this program is called.

    oslo.config would look in our home folder first, which is not Nova's.
    """
    found: List[str] = []
    for name in 'nova', 'nova-compute':
        paths = (
            os.path.join(root, folder, name + suffix)
            for folder in ('etc/nova', 'etc')
        )
        found += list(filter(os.path.exists, paths))[:1]
    return found


def load(
    args: Sequence[str] = (), conf: Optional[cfg.ConfigOpts] = None
) -> cfg.ConfigOpts:
    """Read the configuration as nova-compute would.

    :param args: a command line. Without ``--config-file`` or
        ``--config-dir``, NOVA_PRIORITY_CONFIG or else Nova's usual files
        are read.
    :param conf: the result of :func:`create`, if the caller added options.
    :raises InvalidConfig: if a file is missing, unreadable or malformed.
    """
    if not any(arg.startswith('--config-') for arg in args):
        args = [*default_args(), *args]
    return load_exactly(args, conf)


def load_exactly(
    args: Sequence[str], conf: Optional[cfg.ConfigOpts] = None, root: str = '/'
) -> cfg.ConfigOpts:
    """Like :func:`load`, but without a look at NOVA_PRIORITY_CONFIG.

    :param root: the folder that holds the usual files' ``etc``.
    """
    if conf is None:
        conf = create()
    try:
        conf(
            args=list(args),
            project='nova',
            default_config_files=_usual(root, '.conf'),
            default_config_dirs=_usual(root, '.conf.d'),
        )
    except RecursionError:
        raise InvalidConfig(
            'Cannot read the configuration: config_dir or config_file '
            'refers to itself.'
        ) from None
    except (cfg.Error, OSError, ValueError) as error:
        raise InvalidConfig(
            f'Cannot read the configuration: {cause(error)}'
        ) from None
    for section, name, value in _assignments(conf):
        if '\0' in name + value:
            raise InvalidConfig(
                f'Cannot read the configuration: [{section}] {name!r} holds '
                'a NUL character. The file may be damaged.'
            )
    return conf


def files_read(conf: cfg.ConfigOpts) -> List[str]:
    """Return the files that :func:`load` read, and the folders around them."""
    folders = conf.config_dirs or conf.default_config_dirs
    in_folders = [
        path
        for folder in folders
        for path in sorted(glob.glob(f'{glob.escape(folder)}/*.conf'))
    ]
    named = map(os.path.expanduser, conf.config_file)
    return [*named, *in_folders, *folders]


def misspelt(conf: cfg.ConfigOpts) -> List[Tuple[str, str]]:
    """Return a problem and its fix for each line that would be misread.

    :param conf: the result of :func:`load`.
    """
    ours = {opt.dest: group for group, opts in list_opts() for opt in opts}
    # Nova has several options with nearly this name.
    distinct = ours.keys() - {'weight_multiplier'}
    found = []
    for section, name in sorted({each[:2] for each in _assignments(conf)}):
        if ours.get(name) == section:
            continue
        if section == 'priority':
            nearest = difflib.get_close_matches(name.lower(), ours, 1)
        else:
            # Most options here are Nova's, so the match must be close.
            nearest = difflib.get_close_matches(name.lower(), distinct, 1, 0.9)
            if not nearest:
                continue
        found.append(
            (
                f'[{section}] has no option {name!r}, so it is ignored.',
                f'Did you mean [{ours[nearest[0]]}] {nearest[0]}?'
                if nearest
                else 'Remove it, or look up its name in the manual.',
            )
        )
    return [*found, *_trailing_comments(conf)]


def _trailing_comments(conf: cfg.ConfigOpts) -> Iterator[Tuple[str, str]]:
    read = {
        (group, opt.dest)
        for group, opts in list_opts() + _collect('NOVA_OPTS')
        for opt in opts
        if not opt.secret
    }
    for section, name, value in _assignments(conf):
        if (section, name) in read and re.search(r'\s[#;]', value):
            yield (
                f'[{section}] {name} is {value!r}. A comment after a value '
                'is read as part of the value.',
                'Put the comment on a line of its own.',
            )


def _assignments(conf: cfg.ConfigOpts) -> Iterator[Tuple[str, str, str]]:
    """Yield each section, name and value in the files that were read."""
    # oslo.config has no public way to list the options that it does not know.
    for file in conf._namespace._normalized:
        for section, options in file.items():
            for name, values in options.items():
                yield from ((section, name, value) for value in values)
