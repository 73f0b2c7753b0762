---
- name: Ask systemd about nova-compute
  ansible.builtin.systemd_service:
    name: "{{ _nova_priority_family.unit }}"
  register: _nova_priority_unit

- name: Require that nova-compute has stayed up
  ansible.builtin.assert:
    that:
      - _nova_priority_unit.status.ActiveState == 'active'
      - _nova_priority_unit.status.NRestarts == '0'
    fail_msg: >-
      {{ _nova_priority_family.unit }} did not stay up. Its log has the cause.
    quiet: true
