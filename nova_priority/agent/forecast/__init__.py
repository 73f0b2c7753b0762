"""Records what the pinned VMs use, and promises the CPUs that they leave."""
