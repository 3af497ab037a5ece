# shellcheck shell=bash
# The guest's soft iWARP driver. Debian's kernels are built without it, so it is built here from Debian's
# source. A job loads it into the resumed machine, so both kinds of adapter share one saved machine.
# shellcheck disable=SC2154 # prepare_machine sets `image`

# The headers are only unpacked: installing them would install their kernel on this machine.
build_siw() (
    step "Building soft iWARP for the guest's kernel (once)"
    install_packages make gcc-12 libelf1
    local release version
    read -r release version <"$image/version"
    local base=${release%-amd64} source
    source=linux-source-$(cut -d . -f 1,2 <<<"$release")
    local packages=("$source" "linux-headers-$release" "linux-headers-$base-common" "linux-kbuild-$base")
    packages=("${packages[@]/%/=$version}")

    rm -rf "$image/build" && mkdir "$image/build" && cd "$image/build" || exit
    download_packages "${packages[@]}" || { as_root apt-get update -q && download_packages "${packages[@]}"; } ||
        fail "cannot fetch the source of the guest's kernel $version; if Debian has replaced it, delete $image"
    dpkg-deb --fsys-tarfile "$source"_*.deb | tar xO "./usr/src/$source.tar.xz" | xz -dT0 |
        tar x --strip-components=4 "$source/drivers/infiniband/sw/siw"
    local package
    for package in linux-{headers,kbuild}-*.deb; do dpkg-deb --extract "$package" .; done

    # Without vmlinux the build leaves out BTF, which would need pahole.
    local headers=usr/src/linux-headers-$release
    rm -f "$headers/vmlinux"
    echo "include $PWD/usr/src/linux-headers-$base-common/Makefile" >"$headers/Makefile"
    env -i PATH=/usr/bin:/bin make -s -j "$(nproc)" -C "$headers" M="$PWD/siw" CONFIG_RDMA_SIW=m KCFLAGS=-g0 modules
    mv siw/siw.ko .. && rm -rf "$image/build"
)

# Makes $image/siw.ko if it is missing.
prepare_siw() {
    local lock
    exec {lock}>"$image/lock"
    flock "$lock"
    [[ -f $image/siw.ko ]] || build_siw
    exec {lock}>&-
}
