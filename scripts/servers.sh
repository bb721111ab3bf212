# shellcheck shell=bash
# Stores for tests, on loopback. Source this after build-env.sh, and start one of them.
# It is installed if need be, and TIERFS_TEST_STORE then holds its kind and its URL.

: "${tierfs_build_cache:?source build-env.sh first}"
port=$((20000 + RANDOM % 10000)) data=

# Runs a server until this script ends, and returns once the path in $2 answers.
start_server() {
    export TIERFS_TEST_STORE="$1 http://127.0.0.1:$port"
    "${@:3}" >/dev/null &
    server_pid=$!
    trap 'kill -9 "$server_pid"; wait "$server_pid" 2>/dev/null || true; rm -rf "$data"' EXIT
    curl --silent --output /dev/null --retry 60 --retry-all-errors --retry-delay 1 "http://127.0.0.1:$port$2"
}

start_minio() {
    local prefix=$tierfs_build_cache/minio
    data=$(mktemp -d)
    if ! command -v minio >/dev/null && [ ! -x "$prefix/bin/minio" ]; then
        command -v micromamba >/dev/null || { echo "Put minio, or micromamba to install it, on PATH." >&2 && exit 1; }
        micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge minio-server
    fi
    PATH=$PATH:$prefix/bin MINIO_ROOT_USER=test-access MINIO_ROOT_PASSWORD=test-secret-key MINIO_BROWSER=off \
        MINIO_UPDATE=off MINIO_CI_CD=1 start_server minio /minio/health/cluster \
        minio server --quiet --address "127.0.0.1:$port" "$data"
}

start_azurite() {
    local prefix=$tierfs_build_cache/azurite
    if [ ! -x "$prefix/node_modules/.bin/azurite-blob" ]; then
        command -v npm >/dev/null || tierfs_need_packages npm
        npm install --silent --no-fund --no-audit --prefix "$prefix" azurite@3.35.0
    fi
    AZURITE_ACCOUNTS=devstoreaccount1:dGVzdC1zZWNyZXQta2V5 start_server azurite / \
        "$prefix/node_modules/.bin/azurite-blob" --blobHost 127.0.0.1 --blobPort "$port" --inMemoryPersistence \
        --silent --disableTelemetry --skipApiVersionCheck
}
