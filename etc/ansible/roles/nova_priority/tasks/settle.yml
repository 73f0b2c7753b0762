---
# nova-compute tells systemd that it is ready before it has examined the host.
- name: Give nova-compute time to fail
  ansible.builtin.pause:
    seconds: "{{ nova_priority_settle_seconds }}"
