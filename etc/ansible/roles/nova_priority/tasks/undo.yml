---
- name: Go back while no VM can arrive
  block:
    - name: Stop nova-compute
      ansible.builtin.systemd_service: &stop
        name: "{{ _nova_priority_family.unit }}"
        state: stopped

    - name: Put back the settings that no VM depends on
      nova_priority_rollout: &restore
        step: restore
        state_dir: "{{ _nova_priority_state_dir }}"
        query: "{{ _nova_priority_query }}"
      register: _nova_priority_first_plan

    # Stock Nova would leave that provider in Placement for ever.
    - name: Let nova-compute delete the provider of the lent CPUs
      when:
        - _nova_priority_first_plan.has_sold
        - _nova_priority_first_plan.remove | length > 0
      block:
        - name: Start nova-compute with the package once more
          ansible.builtin.systemd_service: &start
            name: "{{ _nova_priority_family.unit }}"
            state: started

        - name: Let it report to Placement
          ansible.builtin.import_tasks: settle.yml

        - name: Stop nova-compute again
          ansible.builtin.systemd_service: *stop

    - name: Look for VMs that have arrived meanwhile
      nova_priority_rollout: *restore
      register: _nova_priority_plan

    - name: Stop the agent, if it did not run before
      ansible.builtin.systemd_service:
        name: nova-priority-agent
        enabled: false
        state: stopped
      when: _nova_priority_plan.has_agent and not _nova_priority_plan.run_agent

    - name: Remove the packages that were not there before
      ansible.builtin.command:
        argv: "{{ _nova_priority_family.remove + _nova_priority_plan.remove }}"
      when: _nova_priority_plan.remove | length > 0
      changed_when: true

    - name: Install the earlier packages
      ansible.builtin.command:
        argv: "{{ _nova_priority_family.install + _nova_priority_plan.install }}"
      when: _nova_priority_plan.install | length > 0
      changed_when: true

    - name: Restart the agent
      ansible.builtin.systemd_service:
        name: nova-priority-agent
        state: restarted
      when: _nova_priority_plan.run_agent

  always:
    - name: Start nova-compute
      ansible.builtin.systemd_service: *start

- name: Let nova-compute start
  ansible.builtin.import_tasks: settle.yml

- name: See whether nova-compute has failed since
  ansible.builtin.import_tasks: running.yml

- name: Require that nothing had to stay
  ansible.builtin.assert:
    that: _nova_priority_plan.held | length == 0
    fail_msg: >-
      {{ _nova_priority_cause | default('') }}
      The host was rolled back only in part.
      {{ _nova_priority_plan.held | join(' ') }}
      Once that has changed, run rollback.yml.
    quiet: true

- name: End the rollback
  nova_priority_rollout:
    step: forget
    state_dir: "{{ _nova_priority_state_dir }}"
