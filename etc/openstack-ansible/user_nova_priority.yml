---
# OpenStack-Ansible's settings for nova-priority. Copy this file to
# /etc/openstack_deploy, and give the URL and a tag of your copy of the project.

# Each upgrade gives Nova a new virtualenv. This puts the package in every one.
nova_user_pip_packages:
  - "git+{{ nova_priority_git_repo }}@{{ nova_priority_git_tag }}#egg=nova-priority"

# The playbook stops until you set these two.
# nova_priority_git_repo: https://git.example.org/nova-priority
# nova_priority_git_tag: TAG
