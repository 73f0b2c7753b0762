"""The README's instructions, read from the file itself."""

import re
import textwrap

from tools.cloud import sandbox


def _block(pattern):
    """Return the first literal block that has a line with this beginning."""
    text = (sandbox.REPOSITORY / 'README.rst').read_text()
    for found in re.findall(r'::\n\n((?: {4}.*\n|\n)+)', text):
        block = textwrap.dedent(found).strip() + '\n'
        if re.search(f'(?m)^{pattern}', block):
            return block
    raise LookupError(f'No block of README.rst has {pattern!r}.')


def install():
    return _block('apt')


def settings():
    return _block(r'\[compute\]')


def restart():
    return _block('systemctl')


def boot():
    return _block('openstack')
