# "make rpm" fills in the version and the date.

# Skylark brings slice units with the same names as ours.
%bcond_with skylark

# The only unit that a scriptlet may name. To stop or restart a slice would
# kill its VMs.
%global agent nova-priority-agent.service

# It comes with the library, so that it can be loaded before the hook arrives.
%global policy %{_datadir}/selinux/packages/nova_priority.pp

# A hook ends with its own checksum, so its first line must not be rewritten.
%undefine __brp_mangle_shebangs
# These are templates, and files for other tools.
%global __requires_exclude_from /nova_priority/etc/

%global common_description %{expand:
nova-priority lets low-priority VMs use the idle time of the CPUs of pinned
VMs, and give it back at once. It works beside an unmodified Nova.}

Name:           nova-priority
Version:        @VERSION@
Release:        1%{?dist}
Summary:        High- and low-priority VMs for OpenStack Nova
License:        Apache-2.0
Source0:        %{name}-%{version}.tar.gz
Source1:        host.sh
Source2:        library.sh
BuildArch:      noarch

BuildRequires:  checkpolicy
BuildRequires:  policycoreutils
BuildRequires:  python3-devel
BuildRequires:  python3-setuptools
BuildRequires:  systemd
# The build runs the programs, for the hook, the units and the man pages.
BuildRequires:  python3-cliff
BuildRequires:  python3-lxml
BuildRequires:  python3-oslo-config
BuildRequires:  python3-oslo-log
BuildRequires:  python3-oslo-utils

%description %{common_description}


%package -n python3-%{name}
Summary:        %{summary}
# Both are needed to say that the system's own Python is this release.
Requires:       python(abi) = %{python3_version}
Requires:       python3 >= %{python3_version}
Requires:       python3-cliff >= 2.16.0
Requires:       python3-lxml
Requires:       python3-oslo-config >= 6.11.0
Requires:       python3-oslo-log >= 3.44.0
Requires:       python3-oslo-utils >= 3.41.0
Requires(post): coreutils
Requires(postun): coreutils findutils
Suggests:       python3-openstacksdk
Suggests:       python3-requests

%description -n python3-%{name} %{common_description}

This package has the library that Nova loads, and the command nova-priority.
Install it on controllers and on compute hosts.


%package host
Summary:        Enforcement of VM priority on an OpenStack compute host
Requires:       python3-%{name} = %{version}-%{release}
Requires:       python3-prometheus_client
Requires(pre,post,preun): python3-%{name} = %{version}-%{release}
Requires(pre,post,preun,postun): coreutils grep sed systemd
Requires(pre):  (policycoreutils if selinux-policy)
Recommends:     /usr/sbin/tc
Recommends:     systemd-container
%if %{with skylark}
Requires:       skylark
%else
Conflicts:      skylark
%endif

%description host %{common_description}

This package has what makes low VMs give way: the systemd slices, the libvirt
hook and the agent. Install it where libvirt runs.


%prep
%autosetup
mkdir manual
cp -p doc/source/*.rst manual


%build
%py3_build
checkmodule -M -m -o nova_priority.mod etc/selinux/nova_priority.te
semodule_package -o nova_priority.pp -m nova_priority.mod


%install
%py3_install
install -D -m 644 nova_priority.pp %{buildroot}%{policy}
PYTHONPATH=%{buildroot}%{python3_sitelib} PYTHONDONTWRITEBYTECODE=1 \
    %{__python3} -m tools.packaging.stage %{buildroot} --python %{__python3} \
    --library-dir %{python3_sitelib} --unit-dir %{_unitdir}
%if %{with skylark}
rm %{buildroot}%{_unitdir}/*.slice
rm %{buildroot}%{_unitdir}/nova-priority-weights.service
%endif


%check
PYTHONPATH=%{buildroot}%{python3_sitelib} PYTHONDONTWRITEBYTECODE=1 \
    %{__python3} %{buildroot}%{_bindir}/nova-priority plan --help


%post -n python3-%{name}
%include %{SOURCE2}
report_pip_copy 'python3 -m pip uninstall nova-priority'

%preun -n python3-%{name}
# rpm goes on with a transaction in which nova-priority-host refused to go.
if [ $1 -eq 0 ] && [ -e %{_unitdir}/%{agent} ]; then
    echo 'nova-priority: Not removed: nova-priority-host needs it.' >&2
    exit 1
fi

%postun -n python3-%{name}
%include %{SOURCE2}
if [ $1 -eq 0 ]; then
    after_library_removal %{python3_sitelib}
fi


%pre host
%include %{SOURCE1}
# A policy that does not need the module refuses it.
refusal=$(semodule --install %{policy} 2>&1)
# With -S, a copy that pip has left cannot take the library's place.
if ! %{__python3} -IS -c 'import sys
sys.path.append("%{python3_sitelib}")
from nova_priority.host import selinux
sys.exit(selinux.PROBLEM if selinux.blocks_hooks() else 0)'; then
    say "Not installed, since %{policy} could not be loaded. $refusal"
    exit 1
fi
before_unpacking || exit 1

%post host
%include %{SOURCE1}
after_unpacking
# The preset would disable an agent that an install by pip has enabled.
if ! systemctl is-enabled --quiet %{agent}; then
%systemd_post %{agent}
fi
# That agent may also be running.
if [ $1 -eq 1 ] && has_systemd; then
    systemctl try-restart %{agent} || :
fi

%triggerin host -- selinux-policy-targeted
# A newer policy may begin to need the module.
if [ $2 -gt 1 ]; then
    semodule --install %{policy} >/dev/null 2>&1 || :
fi

%preun host
%include %{SOURCE1}
if [ $1 -eq 0 ]; then
    before_removal %{_unitdir} || exit 1
fi
%systemd_preun %{agent}

%postun host
%include %{SOURCE1}
if [ $1 -eq 0 ]; then
    after_removal
    # Other hooks may have come to depend on the module.
    if [ -z "$(ls -A $hooks 2>/dev/null)" ]; then
        semodule --remove nova_priority >/dev/null 2>&1 || :
    fi
fi
%systemd_postun_with_restart %{agent}


%files -n python3-%{name}
%license LICENSE
%doc README.rst manual
%{_bindir}/nova-priority
%{_mandir}/man8/nova-priority.8*
%{python3_sitelib}/nova_priority/
%{python3_sitelib}/nova_priority-%{version}*.egg-info/
%{python3_sitelib}/nova_priority.pth
%{python3_sitelib}/nova_priority.start
%{policy}

%files host
%{_bindir}/nova-priority-agent
%{_bindir}/nova-priority-hook
%{_libexecdir}/nova-priority/
%{_mandir}/man8/nova-priority-*.8*
%{_unitdir}/%{agent}
%if %{without skylark}
%{_unitdir}/nova-priority-weights.service
%{_unitdir}/*_prio_machine.slice
%endif
# These are not configuration files: libvirt would also run an .rpmsave.
%{_sysconfdir}/libvirt/hooks/


%changelog
* @DATE@ nova-priority developers <nova-priority@localhost.invalid> - @VERSION@-1
- Release @VERSION@.
