"""Name what still needs the hook and the units, and then exit with 1."""

import pathlib
import sys

from oslo_config import cfg

from nova_priority import conf
from nova_priority.cmd import base
from nova_priority.cmd import install


def main() -> int:
    root = pathlib.Path('/')
    try:
        config = install._config_below(root)
        reasons = list(install._reasons_to_stay(root, config))
    except (conf.InvalidConfig, cfg.Error, OSError) as error:
        reasons = [f'Cannot tell whether this host needs it: {error}']
    for reason in reasons:
        print(base.printable(reason), file=sys.stderr)
    return 1 if reasons else 0


if __name__ == '__main__':
    sys.exit(main())
