"""Make the man pages from what the programs print for ``--help``."""

import contextlib
import io
import os
import re
from typing import Dict, Iterator, List
from unittest import mock

import nova_priority
from nova_priority.cmd import agent
from nova_priority.cmd import hook
from nova_priority.cmd import main

SECTION = 8
_PURPOSES = {
    'nova-priority': 'size, check and watch hosts that run priority VMs',
    'nova-priority-agent': 'protect high-priority VMs on a compute host',
    'nova-priority-hook': "libvirt's hook for priority VMs",
}
_MANUAL = '/usr/share/doc/python3-nova-priority/manual'


def _escape(text: str) -> str:
    for plain, roff in (
        ('\\', r'\e'),
        ('-', r'\-'),
        ("'", r'\(aq'),
        ('`', r'\(ga'),
        ('~', r'\(ti'),
    ):
        text = text.replace(plain, roff)
    # A line that starts with a dot would be a request.
    return rf'\&{text}'


def _arguments(lines: List[str]) -> Iterator[str]:
    for line in lines:
        if line.startswith('   '):
            yield _escape(line.strip())
            continue
        name, _, meaning = line.strip().partition('  ')
        # A break may follow each choice of a long list.
        name = _escape(name).replace(',', r',\:')
        yield from ('.TP', rf'\fB{name}\fP')
        if meaning:
            yield _escape(meaning.strip())


def _usage(usage: str) -> str:
    words = ' '.join(usage.split()[1:])
    return _escape(words).replace(',', r',\:')


def _body(text: str) -> Iterator[str]:
    """Convert what follows the usage in argparse's help."""
    example = False
    for paragraph in re.split(r'\n{2,}', text.strip('\n')):
        first, *rest = lines = paragraph.splitlines()
        if example:
            yield from ('.IP', '.EX')
            yield from (_escape(line[2:]) for line in lines)
            yield '.EE'
        elif first.startswith('  '):
            yield from _arguments(lines)
        elif first.endswith(':') and all(line[0] == ' ' for line in rest):
            yield from ('.PP', rf'\fI{_escape(first.rstrip(":"))}:\fP')
            yield from _arguments(rest)
            example = first.endswith('::')
        else:
            yield from ('.PP', *map(_escape, lines))


def _commands(app: main.App) -> Iterator[str]:
    yield '.SH COMMANDS'
    for name, entry_point in sorted(app.command_manager):
        command = entry_point.load()(app, None)
        text = command.get_parser(f'{app.NAME} {name}').format_help()
        usage, _, rest = text.partition('\n\n')
        yield from (f'.SS {name}', _usage(usage), *_body(rest))


def _page(program: str, text: str, *more: str) -> str:
    usage, _, rest = text.partition('\n\n')
    others = [f'{name}({SECTION})' for name in _PURPOSES if name != program]
    lines = [
        f'.TH {program.upper()} {SECTION} "" '
        f'"nova-priority {nova_priority.__version__}"',
        # A hyphen in the wrong place would change an option or a path.
        '.nh',
        '.ad l',
        '.SH NAME',
        rf'{program} \- {_PURPOSES[program]}',
        '.SH SYNOPSIS',
        _usage(usage),
        '.SH DESCRIPTION',
        *_body(rest),
        *more,
        '.SH SEE ALSO',
        _escape(', '.join(others)),
        '.PP',
        _escape(f'The manual is in {_MANUAL}.'),
    ]
    return '\n'.join(lines) + '\n'


def pages() -> Dict[str, str]:
    """Return each program's page, by the program's name."""
    # At this width, argparse breaks no line.
    with mock.patch.dict(os.environ, COLUMNS='10000'):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed):
            with contextlib.suppress(SystemExit):
                agent.main(['--help'])
        app = main.App()
        return {
            app.NAME: _page(
                app.NAME, app.parser.format_help(), *_commands(app)
            ),
            agent.PROGRAM: _page(agent.PROGRAM, printed.getvalue()),
            'nova-priority-hook': _page('nova-priority-hook', hook.USAGE),
        }
