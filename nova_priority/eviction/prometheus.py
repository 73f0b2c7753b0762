"""The first release's path to ``nova_priority.prometheus``."""

import sys

from nova_priority import prometheus

sys.modules[__name__] = prometheus
