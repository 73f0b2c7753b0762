"""Find out whether the overrides would be active in this interpreter."""

import importlib
import importlib.util
from typing import List, NamedTuple, Optional

from nova_priority import switch
from nova_priority.overrides import loader
from nova_priority.overrides import seams
from nova_priority.overrides import verify

MONKEYPATCH = 'monkeypatch'
PATCH = 'patch'


class Report(NamedTuple):
    #: The delivery modes in force. With none, Nova runs as stock.
    modes: List[str]
    #: Why Nova's services would refuse to start.
    fault: Optional[str] = None
    #: False for a Nova that has only the patches of release 1.0.0.
    can_sell: bool = True


def inspect() -> Optional[Report]:
    """Import Nova as its services do. Return None if it is not installed."""
    if importlib.util.find_spec('nova') is None:
        return None
    importlib.import_module('nova')
    modes = [MONKEYPATCH] if switch.installed else []
    if len(verify.unpatched(loader.nova_root())) < len(seams.SEAMS):
        modes.append(PATCH)
    if not modes:
        return Report(modes)
    try:
        importlib.import_module('nova.objects').register_all()
        for module in sorted(seams.MODULES):
            importlib.import_module(module)
    except seams.SeamError as error:
        return Report(modes, str(error))
    return Report(modes, can_sell=loader.can_sell())
