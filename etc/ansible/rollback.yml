---
- name: Undo the last roll-out, one compute host at a time
  hosts: compute
  serial: 1
  any_errors_fatal: true
  become: true
  gather_facts: false
  tasks:
    - name: Roll back
      ansible.builtin.import_role:
        name: nova_priority
        tasks_from: rollback
