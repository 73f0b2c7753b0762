"""High- and low-priority VMs for OpenStack Nova."""

# Every Python process on the host runs this file: import nothing here.

__version__ = '1.1.0'
