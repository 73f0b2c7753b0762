#!/bin/sh
# Build the packages from the working tree into dist/, with the distribution's
# own tools and libraries. As root, it installs those that are missing.
#
# Usage: tools/packaging/build.sh deb | rpm [RPMBUILD_OPTION...]
set -eu
cd "$(dirname "$0")/../.."
here=$PWD/tools/packaging
dist=$PWD/dist
version=$(sed -n "s/^__version__ = '\(.*\)'$/\1/p" nova_priority/__init__.py)
name=nova-priority-$version

# A virtualenv or another Python must not take the distribution's place.
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
unset PYTHONPATH PYTHONHOME
umask 022

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

as_root() {
    if [ "$(id -u)" != 0 ]; then
        echo "Build tools are missing. Run this as root, and try again:" >&2
        printf "'%s' " "$@" >&2
        echo >&2
        exit 1
    fi
    "$@"
}

# Takes a list in the syntax of Build-Depends.
apt_satisfy() {
    dpkg-checkbuilddeps -I -d "$1" "$here/debian/control" 2>/dev/null && return
    [ "$(id -u)" != 0 ] || apt-get update -qq
    export DEBIAN_FRONTEND=noninteractive
    as_root apt-get satisfy -y -qq --no-install-recommends --no-remove "$1"
}

copy_source() {
    mkdir "$work/$name"
    tar -c --exclude=__pycache__ LICENSE MANIFEST.in README.rst doc/source \
        etc nova_priority nova_priority.pth nova_priority.start patches \
        pyproject.toml setup.cfg setup.py tools/__init__.py tools/packaging |
        tar -x -C "$work/$name" --no-same-owner --no-same-permissions
    chmod -R a+rX "$work/$name"
}

# Earlier builds go, so that dist/*.deb and dist/*.rpm name one version.
publish() {
    kind=$1
    shift
    mkdir -p "$dist"
    rm -f "$dist"/*nova-priority*."$kind"
    cp "$@" "$dist"
    ls "$dist"/*nova-priority*."$kind"
}

build_deb() {
    apt_satisfy "dpkg-dev, $(
        sed -n '/^Build-Depends:/,/^[^ ]/s/^ //p' "$here/debian/control" |
            tr '\n' ' ' | sed 's/, $//'
    )"
    copy_source
    cd "$work/$name"
    cp -R tools/packaging/debian .
    cat >debian/changelog <<EOF
nova-priority ($version) unstable; urgency=medium

  * Release $version.

 -- $(sed -n 's/^Maintainer: //p' debian/control)  $(date -R)
EOF
    # Nothing is compiled, so build-essential is not needed.
    dpkg-buildpackage --build=all --no-sign --no-pre-clean \
        --ignore-builtin-builddeps
    publish deb "$work"/*.deb
}

# Its arguments go to rpmbuild.
build_rpm() {
    spec=$work/nova-priority.spec
    sed -e "s/@VERSION@/$version/" \
        -e "s/@DATE@/$(LC_ALL=C date '+%a %b %d %Y')/" \
        "$here/rpm/nova-priority.spec" >"$spec"
    if [ -e /etc/debian_version ]; then
        apt_satisfy "dpkg-dev, rpm, checkpolicy, semodule-utils, python3-cliff,
            python3-lxml, python3-oslo.config, python3-oslo.log,
            python3-oslo.utils, python3-setuptools"
        # Debian's rpm has no record of what is installed, and few macros.
        set -- --nodeps --load "$here/rpm/debian.macros" "$@"
    else
        tools=$(sed -n 's/^BuildRequires: *//p' "$spec")
        # shellcheck disable=SC2086
        rpm -q --quiet --whatprovides rpm-build $tools ||
            as_root dnf install -y rpm-build $tools
    fi
    copy_source
    tar -czf "$work/$name.tar.gz" -C "$work" "$name"
    cp "$here"/scriptlets/*.sh "$work"
    rpmbuild -ba --define "_topdir $work/rpm" --define "_sourcedir $work" \
        "$@" "$spec"
    # The source package is kept apart, since dnf cannot install it.
    mkdir -p "$dist/source"
    cp "$work"/rpm/SRPMS/*.rpm "$dist/source"
    publish rpm "$work"/rpm/RPMS/noarch/*.rpm
}

case ${1:-} in
deb) build_deb ;;
rpm)
    shift
    build_rpm "$@"
    ;;
*)
    echo "Usage: $0 deb | rpm [RPMBUILD_OPTION...]" >&2
    exit 2
    ;;
esac
