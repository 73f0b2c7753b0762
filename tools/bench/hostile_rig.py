"""A high guest, four low ones and an ordinary one, under the real agent."""

import math
import time
from typing import NamedTuple, Optional, Sequence

from nova_priority import priority
from tools.bench import load
from tools.bench import report
from tools.bench import rig
from tools.bench import tenant
from tools.cloud import agent
from tools.cloud import libvirtd
from tools.cloud import machine
from tools.cloud import sandbox
from tools.cloud import waiting

RATE = 400
#: How long the guard has to cap the right VMs.
PATIENCE = 40.0

_WARM_UP = 0.1


class Sample(NamedTuple):
    #: The high vCPU's time runnable but waiting, over its time running.
    wait: float
    #: In seconds.
    cpu_per_request: float
    p99: float
    #: The CPUs that each low VM used.
    low: Sequence[float]


class Host:
    def __init__(self, box: sandbox.Sandbox) -> None:
        dedicated, self.shared = machine.usable_cpus()[:2]
        self.agent = agent.Agent(
            box,
            {
                'cpu_dedicated_set': dedicated,
                'cpu_shared_set': self.shared,
                'cpu_priority_mix_enable': True,
            },
        )
        daemon = libvirtd.Libvirtd(box)
        daemon.install_hook([self.agent.config_file])
        daemon.start()
        self.high = tenant.Tenant(
            daemon, 'high', priority.HIGH, str(dedicated)
        )
        rig.move_emulator_away(self.high, self.shared)
        self.ordinary = tenant.Tenant(
            daemon, 'ordinary', None, str(self.shared)
        )
        self.low = [
            tenant.Tenant(
                daemon, f'low{n}', priority.LOW, f'{dedicated},{self.shared}'
            )
            for n in range(rig.LOW_VMS)
        ]
        self._options: dict[str, object] = {}
        self.agent.start()
        # The first pass over its memory costs a guest page faults.
        for vm in (*self.low, self.ordinary):
            vm.tell(tenant.STREAM)
            time.sleep(1)
            vm.tell(tenant.REST)

    def set_guard(self, cap: Optional[float], caps_all: bool = False) -> None:
        """Set the cap or, with None, turn the guard and its verdicts off."""
        options: dict[str, object] = {}
        if cap:
            options = {
                'cache_guard': True,
                'cache_guard_cpus': cap,
                'cache_guard_caps_all': caps_all,
            }
        if options == self._options:
            return
        self._options = options
        reloads = self._reloads()
        self.agent.reload(**options)

        def has_reloaded() -> bool:
            self._serve(_WARM_UP)
            return self._reloads() > reloads

        waiting.until(has_reloaded, 'the agent to reload', interval=0)

    def order(self, orders: Sequence[bytes]) -> None:
        """Tell each low VM what to do."""
        # A capped VM is slow to answer, so all get their orders first.
        for vm, order in zip(self.low, orders):
            vm.socket.send(order)
        while not all(vm.has_answered() for vm in self.low):
            self._serve(_WARM_UP)
        for vm in self.low:
            vm.socket.recv(1)

    def offenders(self) -> set[int]:
        """Return the numbers of the low VMs that the guard has confirmed."""
        named = self.agent.labels('cache_offender', 'domain')
        return {n for n, vm in enumerate(self.low) if vm.name in named}

    def capped(self) -> int:
        return int(self.agent.metric('cache_guard_capped_vms') or 0)

    def await_verdict(self, offenders: set[int]) -> float:
        """Return the seconds until the guard caps these low VMs and no other.

        The high VM works meanwhile. If that takes too long, return infinity.
        """
        began = time.monotonic()
        while time.monotonic() < began + PATIENCE:
            if self.offenders() == offenders:
                if self.capped() == len(offenders):
                    return time.monotonic() - began
            self._serve(0.5)
        return math.inf

    def await_all_capped(self) -> None:
        def are_capped() -> bool:
            self._serve(_WARM_UP)
            return self.capped() == len(self.low)

        waiting.until(are_capped, 'the caps', interval=0)

    def sample(self, request: bytes, seconds: float, seed: int) -> Sample:
        self._serve(_WARM_UP, request)
        began, low = time.monotonic(), self._low_seconds()
        before = self.high.schedstat()
        latencies = self._serve(seconds, request, seed)
        high = self.high.schedstat().since(before)
        return Sample(
            high.wait / high.run,
            high.run / len(latencies),
            report.percentile(latencies, 99),
            self._low_since(low, began),
        )

    def low_cpus_at_rest(self, seconds: float) -> float:
        """Return what the low VMs get from the moment the high VM stops."""
        began, low = time.monotonic(), self._low_seconds()
        time.sleep(seconds)
        return sum(self._low_since(low, began))

    def _serve(
        self,
        seconds: float,
        request: bytes = tenant.REQUESTS['256 KiB'],
        seed: int = 0,
    ) -> list[float]:
        arrivals = load.poisson(RATE, seconds, seed)
        with load.punctual(self.shared):
            return load.open_loop(self.high.socket, request, arrivals)

    def _reloads(self) -> int:
        return self.agent.process.log.read_text().count('Reloaded the conf')

    def _low_seconds(self) -> list[float]:
        return [vm.schedstat().run for vm in self.low]

    def _low_since(self, before: list[float], began: float) -> list[float]:
        span = time.monotonic() - began
        return [(a - b) / span for a, b in zip(self._low_seconds(), before)]
