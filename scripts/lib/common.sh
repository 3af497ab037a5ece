# shellcheck shell=bash
# What every script shares: messages, root rights and Debian packages.

PATH=$PATH:/usr/sbin:/sbin

step() { printf '\n== %s\n' "$*"; }

fail() {
    echo "${0##*/}: $*" >&2
    exit 1
}

# Prints the comment at the top of the calling script. Unless that was asked for, it is an error.
usage() {
    local text
    text=$(sed -n '2,/^[^#]/s/^# \?//p' "$0")
    [[ ${1:-} == --help || ${1:-} == -h ]] && echo "$text" && exit 0
    echo "$text" >&2
    exit 2
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || fail "this step needs root, and sudo is not installed: $*"
        sudo "$@"
    fi
}

# Asks for root only when a package is missing.
install_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || fail "this is not Debian; install the equivalents of: ${missing[*]}"
    step "Installing ${missing[*]}"
    as_root apt-get update -q
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends "${missing[@]}"
}

# True when a port of an RDMA adapter is up.
has_adapter() { grep -qs ACTIVE /sys/class/infiniband/*/ports/*/state; }
