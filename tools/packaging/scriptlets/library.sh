# What python3-nova-priority does to a host. The build copies this into the
# scripts of the deb and the RPM. rpm would expand a percent sign.

say() {
    echo "nova-priority: $*" | fold -s -w 79 >&2
}

# Usage: report_pip_copy PIP_COMMAND
report_pip_copy() {
    for copy in /usr/local/lib*/python3*/*-packages/nova_priority; do
        if [ -f "$copy/__init__.py" ]; then
            say "pip has left a copy in $copy, which Nova and the command" \
                "nova-priority may use in place of this package. Remove it" \
                "as follows, then restart Nova's services on this host."
            echo "    $1" >&2
        fi
    done
}

# Every Python imports the package, so one that root starts during the removal
# writes bytecode again. Python would import the folder that is left.
#
# Usage: after_library_removal LIBRARY_DIR
after_library_removal() {
    if [ -d "$1/nova_priority" ]; then
        find "$1/nova_priority" -depth \
            \( -name '*.pyc' -o -type d -empty \) -delete
    fi
    say "Restart Nova's services on this host. Until then, they go on with" \
        "the code that they have loaded."
}
