---
galaxy_info:
  author: nova-priority
  description: Install nova-priority on a compute host, check it, or roll back.
  license: Apache-2.0
  min_ansible_version: "2.15"
dependencies: []
