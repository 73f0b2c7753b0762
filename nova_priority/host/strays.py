"""The kernel's threads that work for one VM, and those outside its cgroup.

The kernel starts them in the root cgroup, where no priority applies. It puts
some of them with their VM, and the others are strays.
"""

import collections
import contextlib
import os
import pathlib
import re
import time
from typing import Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

from nova_priority import priority
from nova_priority.host import cgroups
from nova_priority.host import domains
from nova_priority.host import procfs
from nova_priority.host import writer as host_writer

TIMER = 'kvm-pit/'
VHOST = 'vhost-'

# Each name ends in the id of the thread that asked for it. Before Linux 5.17
# a name is cut to 15 characters, and then the third kind matches nothing.
_NAME = re.compile(rf'({TIMER}|{VHOST}|kvm-nx-lpage-recovery-)(\d+)')
# libvirt gives a VM the cgroup 'emulator' under these alone.
_CONTROLLERS = ('cpu', 'cpuacct', 'cpuset')
# A start and a hot-plug change the domain's state file, and so cause a search
# at once. This is for whatever does not.
_SEARCH_SECONDS = 60

Domains = Tuple[domains.Domain, ...]


class Stray(NamedTuple):
    vm: domains.Domain
    thread: procfs.Process
    #: False if another thread has the same claim to be the VM's only timer.
    is_certain: bool = True

    def __str__(self) -> str:
        return f'{self.thread.name} (process {self.thread.pid})'


class Finder:
    """Gives each domain its ``kernel_threads``."""

    def __init__(self, root: pathlib.Path = cgroups.ROOT) -> None:
        self._proc = str(root / 'proc')
        # A process that reuses an id gets a folder with another inode.
        self._known: Dict[Tuple[str, int], procfs.Process] = {}
        self._given: Domains = ()
        self._result: Domains = ()
        self._search_at = 0.0

    def add_to(self, vms: Domains) -> Domains:
        """Return the domains: the same object if nothing changed."""
        now = time.monotonic()
        if vms is not self._given or now >= self._search_at:
            by_creator = self._search() if vms else {}
            found = tuple(self._with_threads(vm, by_creator) for vm in vms)
            self._given, self._search_at = vms, now + _SEARCH_SECONDS
            if found != self._result:
                self._result = found
        return self._result

    def _search(self) -> Dict[int, List[procfs.Process]]:
        by_creator = collections.defaultdict(list)
        known, self._known = self._known, {}
        for entry in os.scandir(self._proc):
            if not entry.name.isdigit():
                continue
            key = entry.name, entry.inode()
            process = known.get(key) or procfs.process(entry.path)
            # A new kernel thread has its parent's name for a moment.
            if not process or process.name == 'kthreadd':
                continue
            self._known[key] = process
            # Any user can give a process such a name.
            match = process.is_kernel and _NAME.fullmatch(process.name)
            if match:
                by_creator[int(match[2])].append(process)
        return by_creator

    def _with_threads(
        self, vm: domains.Domain, by_creator: Dict[int, List[procfs.Process]]
    ) -> domains.Domain:
        named = [
            thread
            for creator in {vm.pid, *vm.vcpus.values()}
            for thread in by_creator.get(creator, ())
            if not _is_timer(thread) or (vm.uses_kvm and creator == vm.pid)
        ]
        # Once libvirt lists the vCPUs, QEMU has made its timer. A process
        # outside the domain's cgroup may have reused a dead VM's id.
        if not (named and vm.vcpus and vm.cgroup):
            return vm
        qemu = procfs.process(f'{self._proc}/{vm.pid}')
        # An older thread is named after an earlier owner of the id.
        own = [each for each in named if qemu and each.start >= qemu.start]
        return vm._replace(kernel_threads=tuple(sorted(own)))


def _is_timer(thread: procfs.Process) -> bool:
    return thread.name.startswith(TIMER)


def are_hidden(vms: Domains, root: pathlib.Path) -> bool:
    """Tell whether a PID namespace keeps us from seeing these VMs' strays."""
    if not any(vm.uses_kvm and takes_strays(vm) for vm in vms):
        return False
    kthreadd = procfs.process(f'{root / "proc"}/2')
    return not (kthreadd and kthreadd.is_kernel)


def takes_strays(vm: domains.Domain) -> bool:
    """Tell whether a VM's kernel threads belong with its emulator threads."""
    if vm.priority != priority.HIGH:
        return vm.priority == priority.LOW
    # On the CPUs of its vCPUs, each would take its time from the guest. In
    # the root cgroup it can use any CPU, and still goes ahead of low VMs.
    emulator, vcpus = vm.pins['emulator'], vm.vcpu_cpus
    return bool(emulator and vcpus and emulator.isdisjoint(vcpus))


def find(
    vm: domains.Domain, mounts: cgroups.Mounts, root: pathlib.Path
) -> List[Stray]:
    """Return the threads that should be in a VM's cgroup, and are not."""
    if not (vm.kernel_threads and takes_strays(vm)):
        return []
    if vm.priority == priority.HIGH and not _has_cpuset(vm, mounts):
        # They would bring the high weight to any CPU, also to its vCPUs'.
        return []
    controllers = list(_controllers(vm, mounts))
    alive, outside = [], []
    for thread in vm.kernel_threads:
        places = _places(thread, mounts, root)
        if places:
            alive.append(thread)
            if not all(_is_in(vm, places[name]) for name in controllers):
                outside.append(thread)
    # A timer's name has the id within its creator's PID namespace, so that of
    # a VM in some container can be the same.
    timers = set(filter(_is_timer, alive))
    if timers.difference(outside):
        outside = [thread for thread in outside if thread not in timers]
    return [
        Stray(vm, thread, thread not in timers or len(timers) == 1)
        for thread in outside
    ]


def bring_in(
    stray: Stray,
    mounts: cgroups.Mounts,
    root: pathlib.Path,
    writer: host_writer.Writer,
) -> host_writer.Outcome:
    """Move a stray to its VM's emulator threads."""
    outcomes = set()
    for controller in _controllers(stray.vm, mounts):
        threads = stray.vm.threads_path(mounts, controller)
        if threads:
            target = threads / 'emulator'
            outcomes.add(
                _move(stray, controller, target, mounts, root, writer)
            )
    return _worst(outcomes)


def send_back(
    ended: domains.Domain,
    mounts: cgroups.Mounts,
    root: pathlib.Path,
    writer: host_writer.Writer,
) -> None:
    """Take the threads that have outlived a VM out of its cgroup.

    They live while any process holds one of QEMU's files open. They ignore
    signals, so neither systemd nor libvirt could remove the cgroup.
    """
    for thread in ended.kernel_threads:
        places = _places(thread, mounts, root)
        for controller in _controllers(ended, mounts):
            if _is_in(ended, places.get(controller, '')):
                top = mounts.require(controller)
                stray = Stray(ended, thread)
                _move(stray, controller, top.path, mounts, root, writer)
                # libvirt has given up, and systemd tries again only on v2.
                has_systemd = (ended.cgroup or '').endswith('.scope')
                if not (writer.dry_run or (top.version == 2 and has_systemd)):
                    _remove_empty(ended.path(mounts, controller))


def _remove_empty(group: Optional[pathlib.Path]) -> None:
    """The kernel refuses to remove a cgroup that anything is still in."""
    for folder, _, _ in os.walk(str(group), topdown=False) if group else ():
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _has_cpuset(vm: domains.Domain, mounts: cgroups.Mounts) -> bool:
    threads = vm.threads_path(mounts, 'cpuset')
    return bool(threads and (threads / 'emulator/cpuset.cpus').exists())


def _controllers(vm: domains.Domain, mounts: cgroups.Mounts) -> Iterator[str]:
    """Yield one controller of each hierarchy in which the VM has a cgroup."""
    by_path = {vm.path(mounts, name): name for name in _CONTROLLERS}
    return (name for path, name in by_path.items() if path and path.is_dir())


def _places(
    thread: procfs.Process, mounts: cgroups.Mounts, root: pathlib.Path
) -> Dict[str, str]:
    """Return a thread's cgroup by controller, or nothing if it has ended."""
    folder = f'{root / "proc"}/{thread.pid}'
    listed = procfs.cgroups(folder)
    if not listed or procfs.process(folder) != thread:
        return {}
    return {
        name: listed.get(name if hierarchy.version == 1 else '', '')
        for name, hierarchy in mounts.controllers.items()
    }


def _is_in(vm: domains.Domain, place: str) -> bool:
    return f'/{vm.cgroup}/' in f'{place}/'


def _move(
    stray: Stray,
    controller: str,
    target: pathlib.Path,
    mounts: cgroups.Mounts,
    root: pathlib.Path,
    writer: host_writer.Writer,
) -> host_writer.Outcome:
    inwards = target != mounts.require(controller).path
    ended = 'ended'

    def place() -> str:
        # This also makes sure, just before the write, that the id is still
        # that of our thread.
        return _places(stray.thread, mounts, root).get(controller, ended)

    return writer.ensure(
        f'the cgroup of {stray}',
        str(target),
        f'it works for {stray.vm.name}' if inwards else 'its VM has ended',
        read=place,
        # On cgroup v2, cgroup.threads would take no thread from outside.
        act=lambda: host_writer.put(
            target / 'cgroup.procs', str(stray.thread.pid)
        ),
        holds=lambda now: now == ended or _is_in(stray.vm, now) == inwards,
        owner=root / f'proc/{stray.thread.pid}',
    )


def _worst(outcomes: Set[host_writer.Outcome]) -> host_writer.Outcome:
    for outcome in (host_writer.Outcome.FAILED, host_writer.Outcome.CHANGED):
        if outcome in outcomes:
            return outcome
    return host_writer.Outcome.UNCHANGED
