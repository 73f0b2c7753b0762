---
# Kolla-Ansible's settings for nova-priority. Copy this file to
# /etc/kolla/globals.d/nova-priority.yml.

# The hook in libvirt's container reads nova-compute's CPU sets. A folder is
# mounted, since a mounted file would miss the next "reconfigure".
#
# /run/nova-priority needs no line: nova_libvirt and nova_compute have all of
# the host's /run. Keep it so if you replace their default volumes.
nova_libvirt_extra_volumes: >-
  {{ nova_extra_volumes
  + [node_config_directory ~ '/nova-compute/:/etc/nova/:ro'] }}

# For the alerts, turn these on. Without Alertmanager no rules are loaded.
# enable_prometheus: true
# enable_prometheus_alertmanager: true
