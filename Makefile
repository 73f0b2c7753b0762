# Each target does its own set-up. 'make demo KEEP=1' keeps the cloud up, and
# 'make bench ARGS=cpu' passes arguments to the benchmark. 'make unit ARGS=cpus'
# runs the unit tests with that word in their names.
export PATH := $(CURDIR)/.tools/pythons:$(PATH):/usr/sbin:/sbin
TOX := .tools/venv/bin/tox
AT_A_TIME := run-parallel --parallel-no-spinner --parallel

.PHONY: unit test test-all test-hosts demo bench docs generate deb rpm

unit:
	@tools/bootstrap.sh '' 3.12
	$(TOX) run -e latest-unit -- $(ARGS)

# Two environments are made first. The others use the packages that they built.
test: export STESTR_FILTER := --exclude-list tests/slow.txt
test: export SLOW_CORE_TESTS := tests/slow-core.txt
test:
	@tools/bootstrap.sh 'cloud test' 3.6 3.9 3.12
	$(TOX) $(AT_A_TIME) 2 --notest -e e2e-alone,train-core
	$(TOX) $(AT_A_TIME) 3

test-all:
	@tools/bootstrap.sh 'cloud test' 3.6 3.9 3.12
	$(TOX) $(AT_A_TIME) 2 --notest -e e2e-alone,train-full
	$(TOX) $(AT_A_TIME) 2 -m all

# In nested VMs, with systemd, AppArmor, KVM and Debian's own Nova. The longest
# comes first.
test-hosts: deb
	@tools/bootstrap.sh 'cloud hosts' 3.12
	$(TOX) $(AT_A_TIME) 2 -e 'debian,nested-{linux61,linux612}-{v2,v1},packages'

demo:
	@tools/bootstrap.sh cloud 3.9
	$(TOX) run -e demo -- $(if $(KEEP),--keep)

bench:
	@tools/bootstrap.sh cloud 3.9
	$(TOX) run -e bench -- $(ARGS)

docs:
	@tools/bootstrap.sh '' 3.12
	$(TOX) run -e docs

# The packages, in dist/. A hypervisor can build them without tox or pip.
deb rpm:
	@tools/packaging/build.sh $@ $(ARGS)

# The patch series and the sample configuration.
generate:
	@tools/bootstrap.sh '' 3.6 3.9 3.12
	$(TOX) run -m generate
