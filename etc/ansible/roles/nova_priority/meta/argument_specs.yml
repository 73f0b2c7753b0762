---
argument_specs:
  main:
    short_description: Install, configure and check a compute host.
    options:
      nova_priority_settings:
        description: Lines for nova.conf, each below its [section].
        type: str
        no_log: true
      nova_priority_package_dir:
        description: The folder of the deb or rpm files, where Ansible runs.
        type: str
      nova_priority_version:
        description: Which version to install, if that folder has several.
        type: str
      nova_priority_may_be_unknown:
        description: The checks whose result 'unknown' stops no roll-out.
        type: list
        elements: str
      nova_priority_settle_seconds:
        description: How long nova-compute must stay up after a restart.
        type: int
