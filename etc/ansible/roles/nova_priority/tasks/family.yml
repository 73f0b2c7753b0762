---
- name: Learn the distribution
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", distribution]
  when: ansible_facts.os_family is not defined

- name: Require a distribution that has a package
  ansible.builtin.assert:
    that: ansible_facts.os_family in _nova_priority_families
    fail_msg: >-
      There is no package for the family {{ ansible_facts.os_family }}, only
      for {{ _nova_priority_families | join(' and ') }}.
    quiet: true
