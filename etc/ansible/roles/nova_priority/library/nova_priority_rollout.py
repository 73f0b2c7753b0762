#!/usr/bin/python
"""The role's block in nova.conf, and its record of how to go back.

It runs before nova-priority is installed and after it is removed, so it
cannot import it.
"""

import contextlib
import json
import os
import pathlib
import re
import tempfile
import textwrap
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple
from xml.etree import ElementTree

from ansible.module_utils import basic

DOCUMENTATION = """
module: nova_priority_rollout
short_description: Keep a host's roll-out of nova-priority reversible
description:
  - Only the role nova_priority uses this. It returns no line of nova.conf.
options:
  step:
    description:
      - V(begin) records the host's state, and writes the settings.
      - V(accept) ends a roll-out, and keeps its record.
      - V(reopen) takes that record up again, for a rollback on request.
      - V(restore) puts back the settings that no VM depends on.
      - V(forget) ends a rollback.
    type: str
    required: true
    choices: [begin, accept, reopen, restore, forget]
  state_dir:
    description: The folder of the records and of the package files.
    type: path
    required: true
  query:
    description: A command that prints each package's status, name and file.
    type: list
    elements: str
  settings:
    description: The lines for nova.conf.
    type: str
    default: ''
  wanted:
    description: The names of the package files to install.
    type: list
    elements: str
  offered:
    description: The names of all package files that the role copies.
    type: list
    elements: str
"""

NOVA_CONF = pathlib.Path('/etc/nova/nova.conf')
#: nova-compute reads this after nova.conf.
COMPUTE_CONF = pathlib.Path('/etc/nova/nova-compute.conf')
#: Where this exists, nova-compute's command line names those two files.
DEBIAN = pathlib.Path('/etc/debian_version')
#: The VMs that libvirt knows, and those that run.
DOMAINS = (
    pathlib.Path('/etc/libvirt/qemu'),
    pathlib.Path('/run/libvirt/qemu'),
)

#: The package that has the agent's unit.
HOST_PACKAGE = 'nova-priority-host'

# Never change these: later versions must find what earlier ones wrote.
BEGIN = '# BEGIN nova-priority. Ansible rewrites the lines up to END.\n'
END = '# END nova-priority\n'
# An editor may have indented these lines, or changed their ends.
_MARK = re.compile(
    rf'(?m)^[ \t]*({re.escape(BEGIN.strip())}|{END.strip()})[ \t\r]*\n'
)

Option = Tuple[str, str]
MIXING = ('compute', 'cpu_priority_mix_enable')
SELLING = ('priority', 'low_inventory')
#: Nova takes these only in certain combinations, so they stay or go together.
CPU_SETS = (
    ('DEFAULT', 'vcpu_pin_set'),
    ('DEFAULT', 'reserved_host_cpus'),
    ('compute', 'cpu_dedicated_set'),
    ('compute', 'cpu_shared_set'),
)
_DEFAULTS = {
    **dict.fromkeys(CPU_SETS, ''),
    ('DEFAULT', 'reserved_host_cpus'): '0',
    MIXING: 'false',
    SELLING: 'off',
}
_PARTITIONS = {'/high_prio_machine': 'high', '/low_prio_machine': 'low'}


class Refused(Exception):
    """The step cannot be taken. The message quotes no setting."""


class Config(NamedTuple):
    """nova.conf, split at the role's block."""

    head: str
    block: str
    tail: str

    @classmethod
    def parse(cls, text: str) -> 'Config':
        if text and not text.endswith('\n'):
            text += '\n'
        parts = _MARK.split(text)
        if len(parts) == 1:
            return cls(text, '', '')
        if parts[1::2] != [BEGIN.strip(), END.strip()]:
            raise Refused(
                f'{NOVA_CONF} must have one line {BEGIN.strip()!r} and, '
                f'after it, one line {END.strip()!r}, or neither.'
            )
        head, block, tail = parts[::2]
        return cls(head, block.replace('\r\n', '\n'), tail)

    def text(self, block: str) -> str:
        """Return the whole file, with these lines as the block."""
        return self.head + (block and BEGIN + block + END) + self.tail


class VM(NamedTuple):
    name: str
    priority: Optional[str]
    #: Its UUID and its CPUs, if it is pinned.
    pinning: Optional[str]


class Hold(NamedTuple):
    """What a rollback must leave in place, and why."""

    options: List[Option]
    packages: bool
    reasons: List[str]


def as_block(settings: str) -> str:
    lines = textwrap.dedent(settings.lstrip('\ufeff')).strip().splitlines()
    block = ''.join(f'{line}\n' for line in lines)
    meant = [line for line in lines if line.strip()[:1] not in ('', '#', ';')]
    if meant and not meant[0].startswith('['):
        raise Refused(
            'nova_priority_settings must be text, and begin with a section '
            'such as [compute].'
        )
    if _MARK.search(block):
        raise Refused(
            "Take the role's own BEGIN and END lines out of "
            'nova_priority_settings.'
        )
    # Nova would not start, and its error would quote the line.
    for number, line in enumerate(_joined(block), 1):
        if not re.fullmatch(r'|[#;].*|\[.+\]|[^\s\[=:][^=:]*[=:].*', line):
            raise Refused(
                f'Line {number} of nova_priority_settings is not a [section], '
                "a comment or 'name = value', or it is indented."
            )
    return block


def _joined(text: str) -> List[str]:
    """Return the lines. One that continues a value is moved up to its name."""
    lines: List[str] = []
    assignment = None
    for line in map(str.rstrip, text.splitlines()):
        if not line.startswith((' ', '\t')):
            assignment = len(lines) if re.match(r'[^\[#;]', line) else None
        elif assignment is not None:
            lines[assignment] += f' {line.lstrip()}'
            line = ''
        lines.append(line)
    return lines


def values(text: str) -> Dict[Option, str]:
    """Return the options that VMs depend on. As in Nova, the last one wins."""
    found = dict(_DEFAULTS)
    section = ''
    for line in _joined(text):
        header = re.match(r'\[(.+)\]$', line)
        assignment = re.match(r'(\w+)\s*[=:](.*)', line)
        if header:
            section = (
                header[1] if header[1] == 'DEFAULT' else header[1].lower()
            )
        elif assignment and (section, assignment[1]) in found:
            found[section, assignment[1]] = assignment[2].strip().strip('\'"')
    return found


def _mixes(options: Dict[Option, str]) -> bool:
    return options[MIXING].lower() in ('true', '1', 'yes', 'on')


def _named(vms: List[VM]) -> str:
    names = sorted({vm.name for vm in vms})
    more = f' and {len(names) - 3} more' if names[3:] else ''
    return ', '.join(names[:3]) + more


def what_to_hold(
    now: Dict[Option, str],
    earlier: Dict[Option, str],
    vms: List[VM],
    pinned_earlier: List[str],
    has_sold: bool,
    removes_packages: bool,
) -> Hold:
    """Decide which parts of a rollback would harm a VM."""
    options: List[Option] = []
    reasons = []
    low = [vm for vm in vms if vm.priority == 'low']
    # The host cannot tell which low VMs are of a lent flavor.
    if has_sold and low and _mixes(now) and not _mixes(earlier):
        options = [*CPU_SETS, MIXING]
        reasons.append(
            'Mixing and the CPU sets stay, because the host has sold lent '
            f'CPUs, and has low VMs ({_named(low)}).'
        )
    pinned = [vm for vm in vms if vm.pinning not in (None, *pinned_earlier)]
    if pinned and any(now[each] != earlier[each] for each in CPU_SETS):
        options = options or list(CPU_SETS)
        reasons.append(
            'The CPU sets stay, because VMs have been pinned under them '
            f'({_named(pinned)}).'
        )
    ranked = [vm for vm in vms if vm.priority]
    packages = removes_packages and bool(ranked or _mixes(earlier))
    if packages:
        reasons.append(
            'The packages stay, because '
            + (
                f'the host has high or low VMs ({_named(ranked)}).'
                if ranked
                else "mixing is on outside the role's lines of nova.conf."
            )
        )
    return Hold(options, packages, reasons)


def find_vms() -> Iterator[VM]:
    for folder in DOMAINS:
        for path in folder.glob('*.xml'):
            try:
                root = ElementTree.parse(str(path)).getroot()
            except FileNotFoundError:
                continue
            except ElementTree.ParseError as error:
                raise Refused(f'Cannot read {path}: {error}') from None
            # The file of a running VM wraps its domain.
            domain = next(root.iter('domain'), root)
            pins = [
                pin.get('cpuset', '')
                for pin in domain.iterfind('cputune/vcpupin')
            ]
            pinned = pins and all(pin.isdigit() for pin in pins)
            yield VM(
                path.stem,
                _PARTITIONS.get(domain.findtext('resource/partition', '')),
                f'{domain.findtext("uuid")} {",".join(pins)}'
                if pinned
                else None,
            )


def _read(path: pathlib.Path) -> str:
    return path.read_bytes().decode(errors='surrogateescape')


def _in_force(nova_conf: str) -> Dict[Option, str]:
    """Return what nova-compute would read, if this were its nova.conf."""
    texts = [nova_conf, _read(COMPUTE_CONF) if COMPUTE_CONF.exists() else '']
    in_folders = [
        _read(path)
        for file in (NOVA_CONF, COMPUTE_CONF)
        for path in sorted(file.parent.glob(f'{file.name}.d/[!.]*.conf'))
    ]
    # The folders override the files, unless the command line names the files.
    texts = in_folders + texts if DEBIAN.exists() else texts + in_folders
    return values('\n'.join(texts))


class Host:
    """Each public method is a step, and returns the module's result."""

    def __init__(self, module: basic.AnsibleModule) -> None:
        self._module = module
        folder = pathlib.Path(module.params['state_dir'])
        self._store = folder / 'packages'
        # While this exists, nova-compute may not run what the files say.
        self._unfinished = folder / 'unfinished.json'
        self._finished = folder / 'finished.json'

    def begin(self) -> Dict[str, Any]:
        params = self._module.params
        config = Config.parse(_read(NOVA_CONF))
        block = as_block(params['settings'])
        packages, whole = self._packages()
        install = not whole or set(packages.values()) != set(params['wanted'])
        changed = install or block != config.block
        if changed and not self._unfinished.exists():
            self._require_files(packages, params['offered'])
            agent = ['systemctl', 'is-enabled', 'nova-priority-agent']
            self._save(
                {
                    'block': config.block,
                    'packages': packages,
                    'agent': self._module.run_command(agent)[0] == 0,
                    'pinned': [vm.pinning for vm in find_vms() if vm.pinning],
                    'has_sold': False,
                }
            )
        if block != config.block:
            self._write(NOVA_CONF, config.text(block))
        pending = changed or self._unfinished.exists()
        return {
            'changed': pending,
            'install': install,
            'settings_differ': block != config.block,
        }

    def accept(self) -> Dict[str, Any]:
        self._unfinished.replace(self._finished)
        return {'changed': True}

    def reopen(self) -> Dict[str, Any]:
        found = self._unfinished.exists() or self._finished.exists()
        if found and not (
            self._unfinished.exists() or self._module.check_mode
        ):
            self._finished.replace(self._unfinished)
        return {'changed': found}

    def restore(self) -> Dict[str, Any]:
        record = json.loads(_read(self._unfinished))
        config = Config.parse(_read(NOVA_CONF))
        now = _in_force(config.text(config.block))
        earlier = _in_force(config.text(record['block']))
        if now[SELLING].lower() != 'off':
            # A rollback that is held ends the sale, but not what was sold.
            record['has_sold'] = True
            self._save(record)
        packages, whole = self._packages()
        remove = sorted(set(packages) - set(record['packages']))
        hold = what_to_hold(
            now,
            earlier,
            list(find_vms()),
            record['pinned'],
            record['has_sold'],
            bool(remove),
        )
        block = record['block'] + ''.join(
            f'[{section}]\n{name} = {now[section, name]}\n'
            for section, name in hold.options
            if now[section, name] != earlier[section, name]
        )
        if block != config.block:
            self._write(NOVA_CONF, config.text(block))
        if hold.packages:
            remove = install = []
        elif whole and record['packages'].items() <= packages.items():
            install = []
        else:
            install = [
                str(self._store / name) for name in record['packages'].values()
            ]
        return {
            'changed': block != config.block,
            'remove': remove,
            'install': install,
            # A removal stops the agent itself, unless it is refused.
            'has_agent': HOST_PACKAGE in set(packages) - set(remove),
            'run_agent': hold.packages
            or (record['agent'] and HOST_PACKAGE in record['packages']),
            'has_sold': record['has_sold'],
            'held': hold.reasons,
        }

    def forget(self) -> Dict[str, Any]:
        self._unfinished.unlink()
        return {'changed': True}

    def _packages(self) -> Tuple[Dict[str, str], bool]:
        """Return each package's file, and whether all are fully installed."""
        # The query also fails for a package that is merely absent.
        _, output, _ = self._module.run_command(self._module.params['query'])
        rows = [
            row
            for row in re.findall(r'(?m)^(\S+) (\S+) (\S+)$', output)
            if row[0] not in ('not-installed', 'config-files')
        ]
        return (
            {name: file for _, name, file in rows},
            all(status == 'installed' for status, _, _ in rows),
        )

    def _require_files(
        self, packages: Dict[str, str], offered: List[str]
    ) -> None:
        missing = [
            name
            for name in sorted(packages.values())
            if name not in offered and not (self._store / name).exists()
        ]
        if missing:
            raise Refused(
                'The host could not be rolled back to the packages that it '
                f'has. Put {" and ".join(missing)} in '
                'nova_priority_package_dir.'
            )

    def _save(self, record: Dict[str, Any]) -> None:
        # The block may hold a password.
        self._write(self._unfinished, json.dumps(record), private=True)

    def _write(
        self, path: pathlib.Path, text: str, private: bool = False
    ) -> None:
        if self._module.check_mode:
            return
        path = path.resolve()
        handle, draft = tempfile.mkstemp(dir=str(path.parent), prefix='.')
        try:
            with open(handle, 'wb') as file:
                file.write(text.encode(errors='surrogateescape'))
                file.flush()
                os.fsync(handle)
            if private:
                os.replace(draft, str(path))
            else:
                # This keeps the owner, the mode and the SELinux label.
                self._module.atomic_move(draft, str(path))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


def main() -> None:
    names = {'type': 'list', 'elements': 'str'}
    module = basic.AnsibleModule(
        argument_spec={
            'step': {
                'required': True,
                'choices': ['begin', 'accept', 'reopen', 'restore', 'forget'],
            },
            'state_dir': {'type': 'path', 'required': True},
            'query': names,
            'settings': {'type': 'str', 'default': '', 'no_log': True},
            'wanted': names,
            'offered': names,
        },
        supports_check_mode=True,
    )
    try:
        result = getattr(Host(module), module.params['step'])()
    except (Refused, OSError) as error:
        module.fail_json(msg=str(error))
    module.exit_json(**result)


if __name__ == '__main__':
    main()
