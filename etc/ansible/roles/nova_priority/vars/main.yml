---
_nova_priority_names:
  - python3-nova-priority
  - nova-priority-host
_nova_priority_state_dir: /var/lib/nova-priority-rollout
_nova_priority_store: "{{ _nova_priority_state_dir }}/packages"

# Each query prints a package's status, its name and the name of its file.
# The apt module would install python3-apt, and one file at a time.
_nova_priority_families:
  Debian:
    unit: nova-compute
    any_version: _*_all.deb
    version: "_{{ nova_priority_version }}_all.deb"
    query:
      - dpkg-query
      - --show
      - --showformat
      - '${db:Status-Status} ${Package} ${Package}_${Version}_all.deb\n'
    install:
      - env
      - DEBIAN_FRONTEND=noninteractive
      # Ubuntu would restart other services.
      - NEEDRESTART_SUSPEND=1
      - apt-get
      - install
      - --yes
      - --allow-downgrades
      - --no-remove
      - --option=DPkg::Lock::Timeout=300
      - --option=DPkg::Options::=--force-confold
    remove: [dpkg, --remove]
  RedHat:
    unit: openstack-nova-compute
    any_version: -*.noarch.rpm
    version: "-{{ nova_priority_version }}.noarch.rpm"
    query:
      - rpm
      - --query
      - --queryformat
      - 'installed %{NAME} %{NAME}-%{VERSION}-%{RELEASE}.noarch.rpm\n'
    install: [dnf, install, --assumeyes]
    remove: [rpm, --erase]
_nova_priority_family: >-
  {{ _nova_priority_families[ansible_facts.os_family] }}
_nova_priority_query: "{{ _nova_priority_family.query + _nova_priority_names }}"

# The package files where Ansible runs: all versions, and the one to install.
_nova_priority_paths: >-
  {{ [nova_priority_package_dir | realpath] | product(_nova_priority_names)
     | map('join', '/') | list }}
_nova_priority_offered: >-
  {{ query('ansible.builtin.fileglob',
           *(_nova_priority_paths | product([_nova_priority_family.any_version])
             | map('join'))) }}
_nova_priority_wanted: >-
  {{ query('ansible.builtin.fileglob',
           *(_nova_priority_paths | product([_nova_priority_family.version])
             | map('join')))
     | map('basename') | list }}
