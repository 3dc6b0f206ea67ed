#!/usr/bin/env bash
# Installs what is missing of the named sets of tools: build, check, bench, faults, lab, semver,
# valgrind.
# It says what it installs, and asks first on a terminal. If it cannot install, it prints the list.
set -euo pipefail

packages=()
cargo_tools=()

fail() {
    echo "$*" >&2
    exit 1
}

for set in "$@"; do
    case $set in
        build)
            packages+=(build-essential cmake libclang-dev autoconf automake libtool
                libnuma-dev libibverbs-dev librdmacm-dev util-linux)
            ;;
        check)
            packages+=(shellcheck python3-venv mount strace time iproute2 nftables)
            cargo_tools+=(deny@0.22.3)
            ;;
        semver) cargo_tools+=(semver-checks@0.51.0) ;;
        valgrind) packages+=(valgrind) ;;
        faults) packages+=(mount iproute2 nftables util-linux) ;;
        bench) packages+=(iproute2 iperf3 mount nftables perftest python3-venv util-linux) ;;
        lab)
            read -ra for_vm < <("$(dirname "$0")/rdma-vm" --packages)
            read -ra for_nfs < <("$(dirname "$0")/nfs-rdma-up" --packages)
            packages+=("${for_vm[@]}" "${for_nfs[@]}" ibverbs-utils rdmacm-utils strace)
            ;;
        *) fail "usage: $0 [build] [check] [bench] [faults] [lab] [semver] [valgrind]" ;;
    esac
done

agree_to_install() {
    echo "Installing what is missing: $*" >&2
    if [[ -t 0 && -t 2 ]]; then
        read -rp "Go ahead? [Y/n] " answer
        [[ ${answer,,} =~ ^(y|yes|)$ ]] || fail "Nothing was installed."
    fi
}

install_packages() {
    local package missing=() as_root=()
    if ! command -v dpkg-query >/dev/null; then
        # There is no telling what is present, so the build gets its chance.
        echo "This system has no apt. It needs its own versions of: ${packages[*]}" >&2
        return
    fi
    for package in "${packages[@]}"; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} > 0)) || return 0

    local by_hand="Install these packages, then try again: ${missing[*]}"
    command -v apt-get >/dev/null || fail "$by_hand"
    if ((EUID != 0)); then
        command -v sudo >/dev/null || fail "$by_hand"
        as_root=(sudo)
        [[ -t 0 ]] || as_root+=(--non-interactive)
    fi
    agree_to_install "${missing[*]}"
    # One broken source fails the update, yet the packages may well be in another.
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends "${missing[@]}" >&2 || fail "$by_hand"
}

install_packages

for tool in "${cargo_tools[@]}"; do
    if ! cargo "${tool%@*}" --version >/dev/null 2>&1; then
        agree_to_install "cargo-$tool, with cargo install"
        # Without optimisation it builds in a third of the time, and is still fast enough.
        cargo install --quiet --locked --debug "cargo-$tool"
    fi
done
