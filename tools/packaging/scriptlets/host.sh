# What nova-priority-host does to a host. The build copies this into the scripts
# of the deb and the RPM. rpm would expand a percent sign, so there is none.
#
# Nothing here may stop or restart a slice, which would kill its VMs.

hooks=/etc/libvirt/hooks
defaults=/etc/default/nova-priority
# The units that hold low VMs back. They need nothing but systemd and a shell.
static_units='high_prio_machine.slice low_prio_machine.slice
    nova-priority-weights.service'
left_mark='# Left by nova-priority-host, until the next boot.'

say() {
    echo "nova-priority: $*" | fold -s -w 79 >&2
}

has_systemd() {
    [ -d /run/systemd/system ]
}

# The last line that "nova-priority install" gives to the text on the input.
seal() {
    echo "# Written by \"nova-priority install\". sha256:$(
        sha256sum | cut -d ' ' -f 1
    )"
}

is_unedited() {
    [ -f "$1" ] && [ "$(tail -n 1 "$1")" = "$(head -n -1 "$1" | seal)" ]
}

# libvirt looks for hooks only when it starts or reloads. A daemon that is not
# running stays so.
reload_libvirt() {
    has_systemd || return 0
    for daemon in virtqemud libvirtd; do
        if systemctl is-active --quiet $daemon.service; then
            systemctl reload $daemon.service ||
                say "libvirt has not seen the change to its hooks." \
                    "Run 'systemctl reload $daemon'."
        fi
    done
}

# Release 1.0.0 stored the paths of Nova's configuration in the hook itself.
save_config_paths() {
    variable=NOVA_PRIORITY_CONFIG
    [ -f $hooks/qemu.d/nova-priority ] || return 0
    line=$(
        sed -n "s/^export \($variable=.*\)/\1/p" $hooks/qemu.d/nova-priority |
            tail -n 1
    )
    if [ -z "$line" ] || grep -qs "^[[:blank:]]*$variable=" $defaults; then
        return 0
    elif [ -e $defaults ]; then
        { echo && cat; } >>$defaults <<EOF
$line
EOF
    else
        mkdir -p /etc/default
        cat >$defaults <<EOF
$line
EOF
        last=$(seal <$defaults)
        echo "$last" >>$defaults
    fi
}

# The copy goes beside the folder, since libvirt would run one inside it.
save_edited_hooks() {
    for kind in qemu daemon; do
        hook=$hooks/$kind.d/nova-priority
        if [ -f $hook ] && ! is_unedited $hook; then
            copy=$hooks/nova-priority.$kind.saved
            install --backup=numbered --mode=600 $hook $copy
            say "$hook was edited, and the package replaces it. Your version" \
                "is now $copy. Put what you still need of it in a hook of" \
                "your own."
        fi
    done
}

before_unpacking() {
    save_config_paths
    save_edited_hooks
}

# It takes over from an install by pip, and suits the hook to an older libvirt.
after_unpacking() {
    if ! report=$(/usr/bin/nova-priority --quiet install --format value); then
        echo "$report" | grep ' keep ' >&2 || true
        say "Mend the above, then run '/usr/bin/nova-priority install' and" \
            "'systemctl daemon-reload'."
    fi
    for unit in $static_units; do
        if grep -qsxF "$left_mark" "/run/systemd/system/$unit"; then
            rm "/run/systemd/system/$unit"
        fi
    done
    if has_systemd; then
        systemctl daemon-reload || true
    fi
    reload_libvirt
}

# When a hook fails as libvirt restarts, libvirt kills every VM.
refuse_if_hook_is_called() {
    for hook in "$hooks"/qemu "$hooks"/qemu.d/* \
        "$hooks"/daemon "$hooks"/daemon.d/*; do
        if [ -x "$hook" ] && [ "$(basename "$hook")" != nova-priority ] &&
            grep -qs '^[^#]*nova-priority' "$hook" &&
            ! is_unedited "$hook"; then
            say "Not removed: $hook calls nova-priority, and would fail" \
                "without it. Take that call out first."
            return 1
        fi
    done
}

refuse_if_needed() {
    if [ "${NOVA_PRIORITY_FORCE_REMOVAL:-}" != 1 ] &&
        ! /usr/libexec/nova-priority/check-removal; then
        say "Not removed, for the reason above. To remove it anyway, set" \
            "NOVA_PRIORITY_FORCE_REMOVAL=1."
        return 1
    fi
}

# A nova-compute that has not been restarted still mixes, whatever its files
# say by now. Neither it nor a running VM outlives these copies.
#
# Usage: keep_units_until_reboot UNIT_DIR
keep_units_until_reboot() {
    # Without that service, the slices are Skylark's.
    has_systemd && [ -f "$1/nova-priority-weights.service" ] || return 0
    for unit in $static_units; do
        if [ ! -e "/run/systemd/system/$unit" ]; then
            { cat "$1/$unit" && echo "$left_mark"; } \
                >"/run/systemd/system/$unit" || return 1
        fi
    done
}

# Usage: before_removal UNIT_DIR
before_removal() {
    refuse_if_hook_is_called && refuse_if_needed &&
        keep_units_until_reboot "$1" || return 1
    # Before 6.5, libvirt runs these copies, and fails once they are missing.
    for hook in $hooks/daemon $hooks/qemu; do
        if is_unedited "$hook"; then
            rm "$hook"
            reload_libvirt
        fi
    done
}

after_removal() {
    if has_systemd; then
        systemctl daemon-reload || true
    fi
    reload_libvirt
}
