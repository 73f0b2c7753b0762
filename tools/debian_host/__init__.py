"""A fresh Debian compute host in a VM, with Debian's control plane outside."""
