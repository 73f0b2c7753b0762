"""``nova-priority install``.

For packagers:

* To build, run ``nova-priority install --root DIR --bin-dir /usr/bin``. Ship
  all of ``DIR/etc/libvirt/hooks`` as it is, and move the units from
  ``DIR/etc/systemd/system`` to ``/usr/lib/systemd/system``. Do not make the
  hooks configuration files: libvirt also runs a ``.dpkg-old`` or ``.rpmsave``.
  Do not ship ``/etc/default/nova-priority``, which holds a host's own paths.
* After installing or upgrading, run ``/usr/bin/nova-priority install``. It
  finds the package's units and takes over from an install by pip: it keeps the
  stored paths, and removes the unedited copies that hide the package's files.
  Exit code 1 asks the operator to act, and need not fail the script. Then run
  ``systemctl daemon-reload``, and reload whichever of virtqemud and libvirtd
  is active, which tests the hook.
* With SELinux, load the module in ``etc/selinux`` before that command. While
  the policy would not let libvirt run a hook, the command keeps the hooks from
  being executable.
* To remove, delete the files. ``install --remove`` leaves a package's alone.
"""

import argparse
import logging
import os
import pathlib
import sys
from typing import Iterator, Sequence, Tuple

from oslo_config import cfg

from nova_priority import conf
from nova_priority import installation
from nova_priority.cmd import base
from nova_priority.conf import agent as agent_conf
from nova_priority.host import domains
from nova_priority.host import libvirt_daemon

LOG = logging.getLogger(__name__)

_CHANGES = {
    installation.CREATE,
    installation.UPDATE,
    installation.REMOVE,
    installation.DISABLE,
}
_NOVA_CONF = '/etc/nova/nova.conf'


def _own_bin_dir() -> str:
    folder = pathlib.Path(sys.argv[0]).resolve().parent
    if not (folder / 'nova-priority-hook').exists():
        raise installation.InstallError(
            f'nova-priority-hook is not in {folder}. Give its folder with '
            '--bin-dir.'
        )
    return str(folder)


def _config_below(root: pathlib.Path) -> cfg.ConfigOpts:
    """Read the configuration that the installed hook and agent read."""
    named = installation.installed_config(root)
    if not named and root == pathlib.Path('/'):
        return conf.load()
    paths = [root / name.lstrip('/') for name in named or [_NOVA_CONF]]
    args = [
        f'--config-{"dir" if path.is_dir() else "file"}={path}'
        for path in paths
        # Nova may have been removed first.
        if path.exists()
    ]
    return conf.load(args) if args else conf.create()


def _reasons_to_stay(
    root: pathlib.Path, config: cfg.ConfigOpts
) -> Iterator[str]:
    if config.compute.cpu_priority_mix_enable:
        yield (
            'Mixing is on: set [compute] cpu_priority_mix_enable = False and '
            'restart nova-compute.'
        )
    state_dir = root / agent_conf.get(config, 'libvirt_state_dir').lstrip('/')
    names = [
        each.name
        for each in domains.Finder(str(state_dir)).find()
        if each.priority
    ]
    if names:
        more = f' and {len(names) - 3} more' if names[3:] else ''
        yield (
            f'High or low VMs are running ({", ".join(names[:3])}{more}): '
            'move them away, or make them ordinary.'
        )


class Install(base.Lister):
    """Put the libvirt hook and the systemd units in place, or remove them.

    Run it as root where libvirt runs. The files name the programs of this
    installation. Any --config-file or --config-dir that you give is stored in
    /etc/default/nova-priority for the hook and the agent. If you give none,
    those of the last install are kept. A file that you wrote or edited is left
    alone, and the exit code is then 1. No service is started or stopped.

    Where a deb or an RPM has brought the files, it stores the paths, and
    removes its earlier copies that would hide the package's. --remove leaves
    the package's files alone.
    """

    examples = """
        nova-priority install
        nova-priority install --dry-run
        nova-priority install --root debian/tmp --bin-dir /usr/bin
        nova-priority install --remove
    """

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--root',
            type=pathlib.Path,
            default='/',
            metavar='DIR',
            help='Write below this folder, which stands for /.',
        )
        parser.add_argument(
            '--bin-dir',
            type=os.path.abspath,
            metavar='DIR',
            help='Where the host has nova-priority-hook and '
            'nova-priority-agent. By default, beside this program.',
        )
        parser.add_argument(
            '--remove',
            action='store_true',
            help='Remove the files that this command wrote. First run '
            '"systemctl disable --now nova-priority-agent". It is refused '
            'while mixing is on, or a high or low VM is running.',
        )
        parser.add_argument(
            '--force',
            action='store_true',
            help='With --remove, remove the files even if the host still '
            'needs them. Low VMs may then take CPU time from high VMs.',
        )
        parser.add_argument(
            '--dry-run',
            action='store_true',
            help='Show what would be done, and change nothing.',
        )
        self._usage_error = parser.error

    def _refuse_if_needed(self, root: pathlib.Path) -> None:
        try:
            if self.config_args:
                config = self.load_config()
            else:
                config = _config_below(root)
            reasons = list(_reasons_to_stay(root, config))
        except (conf.InvalidConfig, cfg.Error, OSError) as error:
            cause = str(error).rstrip('.')
            reasons = [f'Cannot tell whether this host needs them: {cause}.']
        if reasons:
            raise installation.InstallError(
                'The hook and the units were not removed. '
                f'{" ".join(reasons)} To remove them anyway, add --force.'
            )

    def take_action(
        self, args: argparse.Namespace
    ) -> Tuple[base.Row, Sequence[base.Row]]:
        if args.force and not args.remove:
            self._usage_error('--force works only with --remove')
        if args.remove:
            steps = installation.plan_removal(args.root)
            removes = any(step.action == installation.REMOVE for step in steps)
            if removes and not args.force:
                self._refuse_if_needed(args.root)
        else:
            given = [
                os.path.abspath(os.path.expanduser(arg.partition('=')[2]))
                for arg in self.config_args
            ]
            steps = installation.plan_install(
                args.root,
                args.bin_dir or _own_bin_dir(),
                given or installation.installed_config(args.root),
            )
            # A misspelt path would leave the hook without its CPU sets.
            if self.config_args and args.root == pathlib.Path('/'):
                self.load_config()
        actions = {step.action for step in steps}
        if args.dry_run:
            LOG.info('This is a dry run: nothing was changed.')
        elif actions & _CHANGES:
            installation.carry_out(steps)
            LOG.info(
                "Now run 'systemctl daemon-reload', then %s. Running VMs are "
                'not disturbed.',
                libvirt_daemon.reload_advice(args.root),
            )
        if actions & {installation.KEEP, installation.DISABLE}:
            self.exit_code = 1
        return ('path', 'action', 'note'), [
            (str(step.path), step.action, step.note) for step in steps
        ]
