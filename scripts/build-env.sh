# shellcheck shell=bash
# Source this before running cargo: `. scripts/build-env.sh`.
# It installs the system packages that the build needs, and points cargo at one RocksDB
# library shared by every profile and checkout. Left alone, cargo would compile RocksDB
# (15 minutes on two cores) again for each of them.

tierfs_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tierfs_build_cache=${XDG_CACHE_HOME:-$HOME/.cache}/tierfs-build

# Installs whichever of the named Debian packages are missing, or names them.
tierfs_need_packages() {
    local package missing=() sudo=()
    if ! command -v dpkg-query >/dev/null; then
        echo "Not Debian or Ubuntu: make sure that you have the equivalents of: $*" >&2
        return 0
    fi
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    echo "Installing ${missing[*]}" >&2
    if ! { "${sudo[@]}" apt-get update -qq &&
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"; } >&2; then
        echo "Install these as root, then try again: apt-get install ${missing[*]}" >&2
        return 1
    fi
}

tierfs_need_rocksdb() {
    local version folder
    version=$(grep -A1 '^name = "librocksdb-sys"' "$tierfs_root/Cargo.lock" | sed -n 's/^version = "\(.*\)"/\1/p')
    folder=$tierfs_build_cache/rocksdb-$version-$(uname -m)
    mkdir -p "$folder" || return 1
    (
        set -e
        flock 9
        [ ! -f "$folder/librocksdb.a" ] || exit 0
        echo "Compiling RocksDB into $folder. This happens once, and takes about 15 minutes on two cores." >&2
        env -u ROCKSDB_LIB_DIR CARGO_PROFILE_RELEASE_OPT_LEVEL=2 CARGO_PROFILE_RELEASE_DEBUG=false \
            cargo build --locked --release --manifest-path "$tierfs_root/Cargo.toml" \
            --package librocksdb-sys --target-dir "$folder/target" || exit 1
        mv "$folder"/target/release/build/librocksdb-sys-*/out/librocksdb.a "$folder/" || exit 1
        rm -rf "$folder/target"
    ) 9>"$folder/lock" || return 1
    export ROCKSDB_LIB_DIR=$folder ROCKSDB_STATIC=1
}

tierfs_need_packages build-essential libclang-dev fuse3 ca-certificates && tierfs_need_rocksdb
