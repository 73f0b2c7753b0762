"""Put the libvirt hook and the systemd units in place, or take them away."""

import hashlib
import os
import pathlib
import re
import shlex
from typing import Iterator, List, NamedTuple, Optional, Sequence

from nova_priority import conf
from nova_priority import files
from nova_priority.host import selinux

_PACKAGE = pathlib.Path(__file__).resolve().parent
#: These files are inside an installed package, and beside it in a checkout.
SHIPPED = _PACKAGE / 'etc'
if not SHIPPED.is_dir():
    SHIPPED = _PACKAGE.parent / 'etc'

SELINUX_FIX = (
    f'Build and load the module {SHIPPED}/selinux/nova_priority.te, as its '
    "first lines say, and run 'nova-priority install' again. The slice units "
    'protect high VMs without the hook.'
)

HOOK = 'libvirt/hooks/qemu.d/nova-priority'
#: Before 6.5, libvirt runs only this hook.
ONLY_HOOK = 'libvirt/hooks/qemu'
#: It tests the hook when libvirt's daemon starts or reloads.
DAEMON_HOOK = 'libvirt/hooks/daemon.d/nova-priority'
ONLY_DAEMON_HOOK = 'libvirt/hooks/daemon'
#: It holds this host's own paths, which a package's files cannot.
DEFAULTS = 'default/nova-priority'
DEFAULTS_FIX = (
    f"Write it as {conf.PATHS_VARIABLE}='PATH:PATH', with nothing before or "
    'after it.'
)
_UNITS = 'systemd/system'
_AGENT_UNIT = 'nova-priority-agent.service'
_PACKAGE_BIN = '/usr/bin'
_REPLACED = "The package's file takes its place."

_DEFAULTS_LINE = rf'^[ \t]*({conf.PATHS_VARIABLE}=.*)'
# The hook's shell and the agent's systemd agree only on such a line.
_PLAIN_LINE = (
    rf'\s*{conf.PATHS_VARIABLE}='
    r"""('[^']*'|"[^"$`\\]*"|[^\s'"$`\\;&|<>()~]*)\s*"""
)
# Release 1.0.0 kept the paths in the hook and in the agent's unit.
_CONFIG_LINES = (
    (DEFAULTS, _DEFAULTS_LINE),
    (HOOK, f'^export ({conf.PATHS_VARIABLE}=.*)'),
    (ONLY_HOOK, f'^export ({conf.PATHS_VARIABLE}=.*)'),
    (f'{_UNITS}/{_AGENT_UNIT}', f'^Environment=("?{conf.PATHS_VARIABLE}=.*)'),
)

# The last line of each file. It tells our files from the operator's, and from
# ours that the operator has edited. Never change it: later versions must
# recognize what earlier ones wrote.
_SEAL = '# Written by "nova-priority install". sha256:{}\n'
# systemd would expand or refuse these in a path.
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f"'\\$%]""")

CREATE = 'create'
UPDATE = 'update'
REMOVE = 'remove'
#: The link that enables a unit is pointed at the package's file.
RELINK = 'relink'
#: The hook is made not executable, so that libvirt passes it over.
DISABLE = 'disable'
UNCHANGED = 'unchanged'
#: The file is not ours to change, and the operator has to act.
KEEP = 'keep'
SKIP = 'skip'


class InstallError(Exception):
    """The files cannot be made or written."""


class Step(NamedTuple):
    path: pathlib.Path
    action: str
    note: Optional[str] = None
    content: bytes = b''


def runs_hook_folder(root: pathlib.Path) -> bool:
    """Tell whether libvirt runs ``qemu.d``. If it is absent, assume so."""
    # libvirt 6.5.0 is libvirt.so.0.6005.0.
    releases = [
        int(path.name.split('.')[3])
        for folder in ('usr/lib*', 'usr/lib/*')
        for path in root.glob(f'{folder}/libvirt.so.0.[0-9]*.[0-9]*')
    ]
    return not releases or max(releases) >= 6005


def installed_config(root: pathlib.Path) -> List[str]:
    """Return the configuration that the hook and the agent are told to read.

    If it is empty they read Nova's usual files.
    """
    for name, pattern in _CONFIG_LINES:
        try:
            text = os.fsdecode((root / 'etc' / name).read_bytes())
            found = re.findall(pattern, text, re.MULTILINE)
            words = shlex.split(found[-1]) if found else []
        except (OSError, ValueError):
            continue
        if words:
            paths = words[0].partition('=')[2].split(os.pathsep)
            return [path for path in paths if path]
    return []


def is_packaged(root: pathlib.Path) -> bool:
    """Tell whether a deb or an RPM has brought the hook and the units."""
    return _packaged_unit(root, _AGENT_UNIT) is not None


def plan_install(
    root: pathlib.Path, bin_dir: str, config_paths: Sequence[str]
) -> List[Step]:
    """Decide what to write.

    :param bin_dir: where the host has our programs.
    :param config_paths: what they read in place of Nova's usual files.
    """
    for given in [bin_dir, *config_paths]:
        if _UNSAFE.search(given) or os.pathsep in given:
            raise InstallError(
                f'The path {given!r} has a quote, a control character or one '
                'of \\ $ % : in it. Use a plainer path, or a link to it.'
            )
    if '=' in bin_dir:
        raise InstallError(
            f'The path {bin_dir!r} has = in it, so env would not run the '
            'hook from there. Use a plainer path, or a link to it.'
        )
    packaged = _packaged_unit(root, _AGENT_UNIT)
    if packaged and bin_dir != _PACKAGE_BIN:
        raise InstallError(
            f'A package has installed {packaged} and the hook, and this copy '
            f'in {bin_dir} would take their place. Run '
            f'{_PACKAGE_BIN}/nova-priority, or remove the package first.'
        )
    # The paths come first, since the files that held them may be replaced.
    return [
        *_defaults_steps(root, config_paths),
        *_held_back(root, _hook_steps(root, bin_dir)),
        *_unit_steps(root, bin_dir),
    ]


def plan_removal(root: pathlib.Path) -> List[Step]:
    steps = []
    units = [f'{_UNITS}/{name}' for name in _unit_names()]
    caller = _foreign_caller(root)
    for name in [ONLY_DAEMON_HOOK, DAEMON_HOOK, ONLY_HOOK, HOOK, *units]:
        path = root / 'etc' / name
        shared = name in (ONLY_HOOK, ONLY_DAEMON_HOOK)
        if name in (HOOK, DAEMON_HOOK) and path.exists() and is_packaged(root):
            note = 'Not removed: a package owns this file. Remove the package.'
            steps.append(Step(path, KEEP, note))
        elif name == HOOK and caller and path.exists():
            # The caller would fail without it. When a hook fails as libvirtd
            # restarts, libvirt kills every VM.
            note = (
                f'Not removed: {caller} calls this file. Take that call out, '
                'then run this command again.'
            )
            steps.append(Step(path, KEEP, note))
        elif _is_ours(path):
            steps.append(Step(path, REMOVE))
        elif os.path.lexists(path) and (not shared or _calls_us(path)):
            note = (
                'Not removed: nova-priority did not write this file, or it '
                'was edited. Take out the nova-priority parts by hand.'
            )
            steps.append(Step(path, KEEP, note))
    # A hook or an agent that stays still reads it.
    stays = any(step.action == KEEP for step in steps) or is_packaged(root)
    if _is_ours(root / 'etc' / DEFAULTS) and not stays:
        steps.append(Step(root / 'etc' / DEFAULTS, REMOVE))
    return steps


def carry_out(steps: Sequence[Step]) -> None:
    for step in steps:
        try:
            if step.action == REMOVE:
                step.path.unlink()
            elif step.action == DISABLE:
                step.path.chmod(0o644)
            elif step.action == RELINK:
                _link(step.path, os.fsdecode(step.content))
            elif step.action in (CREATE, UPDATE):
                _write(step.path, step.content)
        except OSError as error:
            raise InstallError(
                f'Cannot {step.action} {step.path}: {error.strerror}. Run '
                'this as root, on a file system that can be written.'
            ) from error


def _write(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # libvirt may run the hook at any moment, and must not see half of it.
    draft = path.with_name(f'.{path.name}.new')
    draft.write_bytes(content)
    draft.chmod(0o755 if content.startswith(b'#!') else 0o644)
    draft.replace(path)


def _link(path: pathlib.Path, target: str) -> None:
    draft = path.with_name(f'.{path.name}.new')
    files.remove(draft)
    draft.symlink_to(target)
    draft.replace(path)


def _defaults_steps(
    root: pathlib.Path, config_paths: Sequence[str]
) -> Iterator[Step]:
    path = root / 'etc' / DEFAULTS
    unclear = unclear_defaults(root)
    if unclear:
        yield Step(path, KEEP, f'{unclear} {DEFAULTS_FIX}')
    if unclear or not config_paths:
        return
    line = f"{conf.PATHS_VARIABLE}='{os.pathsep.join(config_paths)}'"
    step = _write_step(path, f'# For the hook and the agent.\n{line}\n')
    if step.action != KEEP:
        yield step
    elif _names_config(path) and installed_config(root) == list(config_paths):
        yield Step(path, UNCHANGED)
    else:
        raise InstallError(
            f'nova-priority did not write {path}, or it was edited. Put the '
            f'line {line} in it, and run this command again.'
        )


def _text(path: pathlib.Path) -> str:
    return os.fsdecode(path.read_bytes()) if path.is_file() else ''


def _names_config(path: pathlib.Path) -> bool:
    """Tell whether the file of defaults names a configuration."""
    return bool(re.search(_DEFAULTS_LINE, _text(path), re.MULTILINE))


def unclear_defaults(root: pathlib.Path) -> Optional[str]:
    """Name a line in the file of defaults that would be misread."""
    path = root / 'etc' / DEFAULTS
    for number, line in enumerate(_text(path).split('\n'), 1):
        is_ours = conf.PATHS_VARIABLE in line.partition('#')[0]
        if is_ours and not re.fullmatch(_PLAIN_LINE, line):
            return (
                'The hook and the agent would not both understand line '
                f'{number} of {path}.'
            )
    return None


def _hook_steps(root: pathlib.Path, bin_dir: str) -> Iterator[Step]:
    etc = root / 'etc'
    hook, only = etc / HOOK, etc / ONLY_HOOK
    text = _hook(bin_dir)
    tester = (SHIPPED / DAEMON_HOOK).read_text(encoding='utf-8')
    has_folder = runs_hook_folder(root)
    if has_folder and is_packaged(root):
        # libvirt would run these beside the package's.
        for path in [
            etc / ONLY_DAEMON_HOOK,
            only,
            *sorted(hook.parent.glob(f'{hook.name}.*')),
        ]:
            if _is_ours(path):
                yield Step(path, REMOVE, _REPLACED)
    elif _is_ours(only) or not (has_folder or os.path.lexists(only)):
        yield _write_step(only, text)
        step = _write_step(etc / ONLY_DAEMON_HOOK, tester)
        note = (
            'It is yours, so the hook is first seen to run when a VM starts.'
        )
        yield Step(step.path, SKIP, note) if step.action == KEEP else step
        return
    yield _write_step(hook, text)
    yield _write_step(etc / DAEMON_HOOK, tester)
    if not (has_folder or _calls_us(only)):
        yield Step(
            only,
            KEEP,
            'libvirt before 6.5 runs only this hook, and nova-priority did '
            f'not write it. Edit it to run /etc/{HOOK} "$@" with the same '
            'input, print the output and ignore the exit status.',
        )


def _held_back(root: pathlib.Path, steps: Iterator[Step]) -> Iterator[Step]:
    """Keep libvirt from trying a hook that SELinux would not let it run."""
    blocked = selinux.blocks_hooks(root)
    note = f'{selinux.PROBLEM} {SELINUX_FIX}'
    for step in steps:
        if not blocked or step.action not in (CREATE, UPDATE, UNCHANGED):
            yield step
        elif step.path.exists() and step.path.stat().st_mode & 0o111:
            yield Step(step.path, DISABLE, note)
        else:
            yield Step(step.path, KEEP, note)


def _unit_steps(root: pathlib.Path, bin_dir: str) -> Iterator[Step]:
    skylark = (root / 'usr/lib/systemd/system/skylarkd.service').exists()
    for name in _unit_names():
        path = root / 'etc' / _UNITS / name
        packaged = is_packaged(root) and _packaged_unit(root, name)
        if packaged:
            yield from _give_way(root, path, packaged)
        elif skylark and name != _AGENT_UNIT and not os.path.lexists(path):
            yield Step(path, SKIP, 'Skylark brings its own slices.')
        else:
            yield _write_step(path, _unit(name, bin_dir))


def _give_way(
    root: pathlib.Path, path: pathlib.Path, packaged: pathlib.Path
) -> Iterator[Step]:
    """Remove our copy of a unit, which hides the package's."""
    if not os.path.lexists(path):
        yield Step(path, SKIP, f'The package has {packaged}.')
    elif _is_ours(path):
        target = os.fsencode('/' / packaged.relative_to(root))
        for folder in sorted(path.parent.glob('*.wants')):
            link = folder / path.name
            if link.is_symlink():
                yield Step(link, RELINK, 'The unit stays enabled.', target)
        yield Step(path, REMOVE, _REPLACED)
    else:
        note = (
            f'It hides {packaged}, and nova-priority did not write it, or it '
            'was edited. Move your changes to a drop-in, and remove it.'
        )
        yield Step(path, KEEP, note)


def _packaged_unit(root: pathlib.Path, name: str) -> Optional[pathlib.Path]:
    paths = (root / folder / _UNITS / name for folder in ('usr/lib', 'lib'))
    return next((path for path in paths if path.is_file()), None)


def _write_step(path: pathlib.Path, text: str) -> Step:
    content = _sealed(os.fsencode(text))
    if not os.path.lexists(path):
        return Step(path, CREATE, content=content)
    if not _is_ours(path):
        note = (
            'Not replaced: nova-priority did not write this file, or it was '
            'edited. To replace it, move it away and run this command again.'
        )
        return Step(path, KEEP, note)
    same = path.read_bytes() == content
    if content.startswith(b'#!') and not path.stat().st_mode & 0o100:
        same = False
    return Step(path, UNCHANGED if same else UPDATE, content=content)


def _sealed(body: bytes) -> bytes:
    return body + _SEAL.format(hashlib.sha256(body).hexdigest()).encode()


def _is_ours(path: pathlib.Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    content = path.read_bytes()
    return content == _sealed(b''.join(content.splitlines(True)[:-1]))


def _calls_us(path: pathlib.Path) -> bool:
    return path.is_file() and b'nova-priority' in path.read_bytes()


def _foreign_caller(root: pathlib.Path) -> Optional[pathlib.Path]:
    """Return a hook of the operator's that names our wrapper, if any."""
    hook, only = root / 'etc' / HOOK, root / 'etc' / ONLY_HOOK
    for path in [only, *sorted(hook.parent.glob('*'))]:
        if path != hook and _calls_us(path) and not _is_ours(path):
            return path
    return None


def _unit_names() -> List[str]:
    return sorted(path.name for path in (SHIPPED / _UNITS).iterdir())


def _hook(bin_dir: str) -> str:
    text = (SHIPPED / HOOK).read_text(encoding='utf-8')
    program = shlex.quote(os.path.join(bin_dir, 'nova-priority-hook'))
    return re.sub(r'(?m)^HOOK=.*', f'HOOK={program}', text)


def _unit(name: str, bin_dir: str) -> str:
    text = (SHIPPED / _UNITS / name).read_text(encoding='utf-8')
    program = os.path.join(bin_dir, 'nova-priority-agent')
    return re.sub(
        r'(?m)^(Exec\w+=)([-+]?)\S*nova-priority-agent',
        rf'\1"\2{program}"',
        text,
    )
