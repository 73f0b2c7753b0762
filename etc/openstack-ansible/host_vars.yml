---
# Add this to /etc/openstack_deploy/host_vars/HOST.yml for each host that
# mixes, with CPU sets that suit it. It has no effect if a user_*.yml file sets
# the same variable, since those override a host's.
nova_nova_conf_overrides:
  compute:
    cpu_dedicated_set: "0-11"
    cpu_shared_set: "12-13"
    cpu_priority_mix_enable: true
