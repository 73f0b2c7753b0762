"""Whether SELinux would keep libvirt from running any hook."""

import pathlib

from nova_priority.host import cgroups

_FOLDER = 'sys/fs/selinux'
# A policy with both types confines virtqemud, and labels hooks so that it may
# not run them.
_CONFINING_TYPES = (b'virtqemud_t', b'virt_hook_t')
# Our module declares this, so that the policy in the kernel shows it.
_OUR_MARK = b'nova_priority_module_t'

PROBLEM = (
    'SELinux is enforcing, and its policy does not let virtqemud run a hook. '
    'Where it enforces that, a hook keeps every VM from starting, and libvirt '
    'kills the running ones when it restarts.'
)


def blocks_hooks(root: pathlib.Path = cgroups.ROOT) -> bool:
    """:raises PermissionError: if only root may read the policy."""
    if cgroups.read(root / _FOLDER / 'enforce') != '1':
        return False
    # A compiled policy holds the names of its types as they are.
    policy = (root / _FOLDER / 'policy').read_bytes()
    confines = all(name in policy for name in _CONFINING_TYPES)
    return confines and _OUR_MARK not in policy
