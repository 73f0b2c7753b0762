"""``nova-priority check``."""

import argparse
import logging
import textwrap
from typing import Sequence, Tuple

from nova_priority import conf
from nova_priority.cmd import base
from nova_priority.host import cgroups
from nova_priority.manage import startup

LOG = logging.getLogger(__name__)

_WIDTH = 46


class Check(base.Lister):
    """Tell whether this host will protect its high VMs.

    Run it as root. On a compute host it asks the running nova-compute for its
    interpreter and its configuration. Without --probe it changes nothing.

    Each result is success, warning, failure, or unknown for what could not be
    examined. The exit code is 0 if all is well, 1 if there is a warning or an
    unknown, and 2 if there is a failure or an error stopped a check.
    """

    examples = """
        nova-priority check
        nova-priority check --probe
        nova-priority check --fleet
        nova-priority --config-dir /etc/nova/nova.conf.d check -f json
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--role',
            choices=['compute', 'controller'],
            help='Run only the checks for a compute host or for a controller. '
            'By default, a host is a controller if [api_database] connection '
            'is set, and a compute host if it is not, if mixing is on or if '
            'libvirt runs.',
        )
        parser.add_argument(
            '--probe',
            action='store_true',
            help='Also measure, for about two seconds, whether a low task '
            'yields to a high one, on a dedicated CPU that no VM holds. If '
            'the partitions do not exist yet, this makes them as the first '
            'priority VM would.',
        )
        parser.add_argument(
            '--fleet',
            action='store_true',
            help="In place of this host's checks, list the compute nodes of "
            'all cells, with the version, mixing and protection that each '
            'last reported. Run it where you run nova-manage.',
        )

    def run(self, args: argparse.Namespace) -> int:
        if args.fleet and (args.probe or args.role):
            raise base.UsageError(
                'nova-priority check: --probe and --role are for one host, so '
                'they do not go with --fleet.'
            )
        try:
            return super().run(args)
        except Exception as error:
            # cliff would exit with 1, which here stands for a warning.
            what = 'the fleet' if args.fleet else 'this host'
            LOG.exception('Cannot check %s: %s', what, error)
            return 2

    def take_action(
        self, args: argparse.Namespace
    ) -> Tuple[base.Row, Sequence[base.Row]]:
        return self._fleet(args) if args.fleet else self._host(args)

    def _host(
        self, args: argparse.Namespace
    ) -> Tuple[base.Row, Sequence[base.Row]]:
        from nova_priority.checks import base as checks
        from nova_priority.checks import probe
        from nova_priority.checks import registry

        try:
            site = checks.CheckContext(self.load_config(), cgroups.ROOT)
        except conf.InvalidConfig as error:
            findings = [registry.bad_configuration(error)]
        else:
            findings = []
            if args.probe:
                # It comes first, so that the others see the partitions.
                findings += registry.examine(
                    'probe', lambda: probe.probe(site)
                )
            findings += registry.run(site, args.role)
        self.exit_code = registry.exit_code(findings)
        if args.formatter != 'table' or args.columns:
            return registry.Finding._fields, findings
        # Two columns of prose would not fit a terminal.
        return registry.Finding._fields[:-1], [
            (check, result, _wrap(details, fix and f'Fix: {fix}'))
            for check, result, details, fix in findings
        ]

    def _fleet(
        self, args: argparse.Namespace
    ) -> Tuple[base.Row, Sequence[base.Row]]:
        startup.start_nova(self.config_args)
        from nova_priority.checks import fleet
        from nova_priority.checks import registry

        rows = fleet.examine()
        self.exit_code = registry.exit_code(
            [
                registry.Finding('fleet', row.result, row.details, row.fix)
                for row in rows
            ]
        )
        if args.formatter != 'table' or args.columns:
            return fleet.Row._fields, rows
        # A host that is well takes one line.
        return fleet.Row._fields[:-1], [
            (*row[:-2], row.fix and _wrap(row.details, f'Fix: {row.fix}'))
            for row in rows
        ]


def _wrap(*paragraphs: object) -> str:
    return '\n'.join(
        textwrap.fill(
            str(text), _WIDTH, break_long_words=False, break_on_hyphens=False
        )
        for text in paragraphs
        if text
    )
