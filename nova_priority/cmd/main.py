"""``nova-priority``, the operator's command."""

import argparse
import io
import itertools
import logging
import os
import signal
import sys
from typing import Any, List, Optional
import warnings

# Older versions of cliff cannot be imported while standard output is closed.
if sys.stdout is None:
    sys.stdout = io.StringIO()

from cliff import app
from cliff import commandmanager

import nova_priority
from nova_priority.cmd import base

#: The entry points that name the commands. cliff imports all of them at every
#: run, so a command imports Nova, libvirt or an SDK only when it acts.
COMMANDS = 'nova_priority.commands'


class _AppendConfig(argparse.Action):
    """Keep files and folders in one list: the later one overrides."""

    def __call__(
        self, parser: Any, namespace: Any, value: Any, flag: Any = None
    ) -> None:
        argument = f'{self.option_strings[0]}={value}'
        namespace.config_args = [*namespace.config_args, argument]


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return base.printable(' '.join(record.getMessage().split()))


class App(app.App):
    NAME = 'nova-priority'
    LOG = logging.getLogger(__name__)

    def __init__(self, **streams: Any) -> None:
        super().__init__(
            description='Size, check and watch hosts that run high- and '
            'low-priority VMs, and manage the priority of servers.',
            version=nova_priority.__version__,
            command_manager=commandmanager.CommandManager(COMMANDS),
            deferred_help=True,
            **streams,
        )

    def build_option_parser(
        self, description: str, version: str
    ) -> argparse.ArgumentParser:
        parser = super().build_option_parser(description, version)
        parser.prog = self.NAME
        base.shorten_errors(parser)
        parser.add_argument(
            '--config-file',
            action=_AppendConfig,
            dest='config_args',
            default=[],
            metavar='PATH',
            help="Read this file in place of Nova's usual ones, or of those "
            'that NOVA_PRIORITY_CONFIG lists. Can be repeated.',
        )
        parser.add_argument(
            '--config-dir',
            action=_AppendConfig,
            dest='config_args',
            default=[],
            metavar='DIR',
            help='Also read the .conf files of this folder, as Nova does. '
            'Can be repeated.',
        )
        return parser

    def run(self, argv: List[str]) -> int:
        try:
            return super().run(argv)
        except base.UsageError as error:
            print(error, file=self.stderr)
            return 2

    def configure_logging(self) -> None:
        root = logging.getLogger()
        before = list(root.handlers)
        super().configure_logging()
        if self.options.debug or self.options.verbose_level > 1:
            return
        # Hide the long logs of Nova and oslo. We report errors in one line.
        root.setLevel(logging.CRITICAL)
        logging.getLogger('nova_priority').setLevel(logging.INFO)
        logging.getLogger('nova_priority.overrides').setLevel(logging.ERROR)
        warnings.simplefilter('ignore')
        for handler in root.handlers:
            if handler not in before and not hasattr(handler, 'baseFilename'):
                handler.setFormatter(_OneLine())

    def initialize_app(self, argv: List[str]) -> None:
        # With no command, show the help rather than cliff's shell.
        if not argv:
            self.options.deferred_help = True
        elif argv[0] == 'help':
            # cliff turns 'plan --cpus 4 --help' into 'help plan --cpus 4',
            # and its help command would refuse the option.
            argv[:] = itertools.takewhile(lambda arg: arg[:1] != '-', argv)


def _cannot_write(cause: object) -> int:
    print(f'{App.NAME}: cannot write the output: {cause}.', file=sys.stderr)
    return os.EX_IOERR


def main(argv: Optional[List[str]] = None) -> int:
    if sys.__stdout__ is None:
        return _cannot_write('standard output is closed')
    # A server's name may have characters that the terminal's encoding lacks.
    stdout = io.TextIOWrapper(
        open(sys.stdout.fileno(), 'wb', closefd=False),
        encoding=sys.stdout.encoding,
        errors='backslashreplace',
        line_buffering=sys.stdout.isatty(),
    )
    try:
        code = App(stdout=stdout).run(sys.argv[1:] if argv is None else argv)
    except SystemExit as stop:
        # Older versions of cliff end --help in this way.
        code = int(stop.code or 0)
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        code = 128 + signal.SIGPIPE
    try:
        stdout.close()
    except BrokenPipeError:
        # The reader has had enough, as with '| head'.
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _cannot_write(error.strerror)
    return code
