"""Run ``nova-priority`` inside a test's own process."""

import collections
import contextlib
import io
import json
import logging
import warnings

from nova_priority.cmd import main


class Result(collections.namedtuple('Result', 'code out err')):
    @property
    def json(self):
        return json.loads(self.out)


def run(*argv):
    out, err = io.StringIO(), io.StringIO()
    root = logging.getLogger()
    ours = map(logging.getLogger, ('nova_priority', 'nova_priority.overrides'))
    handlers = list(root.handlers)
    levels = {logger: logger.level for logger in (root, *ours)}
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(err):
            code = main.App(stdout=out, stderr=err).run(list(map(str, argv)))
    except SystemExit as stop:
        code = stop.code
    finally:
        root.handlers[:] = handlers
        for logger, level in levels.items():
            logger.setLevel(level)
    return Result(code, out.getvalue(), err.getvalue())
