"""Apply overrides to a module of Nova, in either delivery mode."""

import functools
import importlib
import pathlib
import sys
import types
from typing import List

from nova_priority import switch
from nova_priority.overrides import seams
from nova_priority.overrides import verify


def apply(module_name: str, seam_name: str) -> None:
    """Apply one override. A patched module of Nova ends with this call."""
    _apply(sys.modules[module_name], [seam_name])


def apply_all(module: types.ModuleType) -> None:
    """Apply every override of a module that has just been imported."""
    _apply(
        module,
        [seam.name for seam in seams.SEAMS if seam.module == module.__name__],
    )


def nova_root() -> pathlib.Path:
    """Return the folder that holds ``nova/``."""
    return pathlib.Path(next(iter(sys.modules['nova'].__path__))).parent


def _apply(module: types.ModuleType, seam_names: List[str]) -> None:
    # An exception here fails the import, so the service does not start.
    _verify_tree()
    _refuse_if_moved(verify.moved_seams(module))
    for name in seam_names:
        importlib.import_module(f'{__package__}.{name}').override(module)


def active_seams() -> List[seams.Seam]:
    """Return the seams that this Nova has, given that it has any."""
    missing = [] if switch.installed else verify.unpatched(nova_root())
    return [seam for seam in seams.SEAMS if seam not in missing]


def can_sell() -> bool:
    return any(seam.for_selling for seam in active_seams())


@functools.lru_cache(maxsize=None)
def _verify_tree() -> None:
    root = nova_root()
    _refuse_if_moved(verify.missing_modules(root))
    active = active_seams()
    missing = [seam for seam in seams.SEAMS if seam not in active]
    if missing and missing != [s for s in seams.SEAMS if s.for_selling]:
        raise seams.SeamError(
            f'The Nova in {root} has only some of the nova-priority patches. '
            f'Missing: {", ".join(seam.name for seam in missing)}. '
            'Apply the whole series, or reverse it.'
        )


def _refuse_if_moved(faults: List[str]) -> None:
    if faults:
        raise seams.SeamError(
            f'nova-priority does not fit this Nova: {"; ".join(faults)}. '
            'Install a release of nova-priority that supports it, or run '
            f'without priorities: set {switch.VARIABLE}=0 and reverse any '
            'patches.'
        )
