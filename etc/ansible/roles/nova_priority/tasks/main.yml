---
- name: Choose between deb and rpm
  ansible.builtin.import_tasks: family.yml

- name: Require one file for each package
  ansible.builtin.assert:
    that:
      - _nova_priority_wanted | length == _nova_priority_names | length
      - _nova_priority_wanted[0].startswith(_nova_priority_names[0])
      - _nova_priority_wanted[1].startswith(_nova_priority_names[1])
    fail_msg: >-
      {{ nova_priority_package_dir | realpath }} must have one file for each of
      {{ _nova_priority_names | join(' and ') }}, but has
      {{ _nova_priority_wanted | join(', ') or 'none' }}. Run 'make deb' or
      'make rpm', or choose a version with nova_priority_version.
    quiet: true

- name: Copy the package files, which a later rollback needs too
  ansible.builtin.copy:
    src: "{{ item }}"
    dest: "{{ _nova_priority_store }}/"
    mode: "0644"
    directory_mode: "0755"
  loop: "{{ _nova_priority_offered }}"
  loop_control:
    label: "{{ item | basename }}"
  diff: false

# This is also 'changed' if an earlier run did not reach its end.
- name: Record the host's state, and write the settings
  nova_priority_rollout:
    step: begin
    state_dir: "{{ _nova_priority_state_dir }}"
    query: "{{ _nova_priority_query }}"
    settings: "{{ nova_priority_settings }}"
    wanted: "{{ _nova_priority_wanted }}"
    offered: "{{ _nova_priority_offered | map('basename') | list }}"
  register: _nova_priority_begun

- name: Say what a real run would do
  ansible.builtin.debug:
    msg:
      install: >-
        {{ _nova_priority_wanted if _nova_priority_begun.install else [] }}
      change nova.conf: "{{ _nova_priority_begun.settings_differ }}"
      restart nova-compute: "{{ _nova_priority_begun is changed }}"
  when: ansible_check_mode

- name: Bring the change into force, and check it
  when: not ansible_check_mode
  block:
    - name: Install the packages
      ansible.builtin.command:
        argv: >-
          {{ _nova_priority_family.install
             + [_nova_priority_store] | product(_nova_priority_wanted)
               | map('join', '/') | list }}
      when: _nova_priority_begun.install
      changed_when: true

    - name: Run the agent
      ansible.builtin.systemd_service:
        name: nova-priority-agent
        enabled: true
        state: "{{ _nova_priority_begun is changed
          | ternary('restarted', 'started') }}"
      register: _nova_priority_agent
      # The check can name the cause, so it comes before the failure.
      ignore_errors: true

    - name: Restart nova-compute # noqa: no-handler
      ansible.builtin.systemd_service:
        name: "{{ _nova_priority_family.unit }}"
        state: restarted
      when: _nova_priority_begun is changed
      register: _nova_priority_restart
      ignore_errors: true

    - name: Check the host
      ansible.builtin.import_tasks: check.yml

    - name: Require that both services have started
      ansible.builtin.assert:
        that:
          - _nova_priority_agent is not failed
          - _nova_priority_restart is not failed
        fail_msg: A service did not start. Its error is above.
        quiet: true

    - name: Accept the change # noqa: no-handler
      nova_priority_rollout:
        step: accept
        state_dir: "{{ _nova_priority_state_dir }}"
      when: _nova_priority_begun is changed

  rescue:
    - name: Remember the cause
      ansible.builtin.set_fact:
        _nova_priority_cause: >-
          {{ ansible_failed_result.stderr | default('', true)
             or ansible_failed_result.msg }}

    - name: Roll the host back # noqa: no-handler
      ansible.builtin.include_tasks: undo.yml
      when: _nova_priority_begun is changed

    - name: Stop the roll-out
      ansible.builtin.fail:
        msg: >-
          {{ _nova_priority_cause }}
          {{ 'The host was rolled back.' if _nova_priority_begun is changed
             else 'This run changed nothing, so nothing was rolled back.' }}
