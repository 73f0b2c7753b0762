---
- name: Roll nova-priority out, one compute host at a time
  hosts: compute
  serial: 1
  any_errors_fatal: true
  become: true
  gather_facts: false
  roles:
    - nova_priority
