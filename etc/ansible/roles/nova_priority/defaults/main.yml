---
# meta/argument_specs.yml describes these.
nova_priority_settings: ""
nova_priority_package_dir: "{{ role_path }}/../../../../dist"
nova_priority_version: "*"
nova_priority_may_be_unknown:
  - hook
nova_priority_settle_seconds: 30
