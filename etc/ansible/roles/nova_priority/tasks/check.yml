---
- name: Let the services start # noqa: no-handler
  ansible.builtin.import_tasks: settle.yml
  when: _nova_priority_begun is changed

# A copy that pip has left in /usr/local must not answer for the package.
- name: Run nova-priority check
  ansible.builtin.command:
    argv: [/usr/bin/nova-priority, check, --role, compute, --probe, -f, json]
  register: _nova_priority_check
  changed_when: false
  failed_when: not _nova_priority_check.stdout.startswith('[')

- name: Judge the findings
  vars:
    _nova_priority_rows: "{{ _nova_priority_check.stdout | from_json }}"
    _nova_priority_tolerated: >-
      {{ _nova_priority_rows | selectattr('result', '==', 'warning') | list
         + _nova_priority_rows | selectattr('result', '==', 'unknown')
           | selectattr('check', 'in', nova_priority_may_be_unknown) | list }}
    _nova_priority_faults: >-
      {{ _nova_priority_rows | rejectattr('result', '==', 'success')
         | reject('in', _nova_priority_tolerated) | list }}
  block:
    - name: Show the findings that stop nothing
      ansible.builtin.debug:
        var: _nova_priority_tolerated
      when: _nova_priority_tolerated | length > 0

    # A check that breaks is 'unknown' too, but the exit code is then 2.
    - name: Require that no check has failed
      ansible.builtin.assert:
        that:
          - _nova_priority_faults | length == 0
          - _nova_priority_check.rc in [0, 1]
        fail_msg: >-
          nova-priority check did not pass.
          {% for row in _nova_priority_faults or _nova_priority_tolerated -%}
          {{ row.check }} ({{ row.result }}): {{ row.details }}
          {{ row.fix or '' }}
          {% endfor %}
        quiet: true

- name: See whether nova-compute has failed since its restart # noqa: no-handler
  ansible.builtin.import_tasks: running.yml
  when: _nova_priority_begun is changed
