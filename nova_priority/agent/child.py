"""How the agent starts its helper processes."""

import os
import sys
from typing import Any, Dict


def running(module: str, *arguments: str) -> Dict[str, Any]:
    """Return what ``subprocess`` needs to run one of our modules."""
    return {
        'args': [sys.executable, '-m', module, *arguments],
        # By itself, Python may first find another release that pip has left.
        'env': {**os.environ, 'PYTHONPATH': os.pathsep.join(sys.path)},
        # Python would import from our working directory, as root.
        'cwd': '/',
    }
