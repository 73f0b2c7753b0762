---
- name: Choose between deb and rpm
  ansible.builtin.import_tasks: family.yml

- name: Look for a roll-out to undo
  nova_priority_rollout:
    step: reopen
    state_dir: "{{ _nova_priority_state_dir }}"
  register: _nova_priority_reopened

- name: Roll the host back
  ansible.builtin.include_tasks: undo.yml
  when: _nova_priority_reopened is changed and not ansible_check_mode
