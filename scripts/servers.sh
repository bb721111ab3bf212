# shellcheck shell=bash
# Stores for tests, on loopback. Source this after build-env.sh, and start one of them.
# It is installed if need be, and TIERFS_TEST_STORE then holds its kind and its URL.

: "${tierfs_build_cache:?source build-env.sh first}"
data='' server_pids=() server_sockets=()

# Finds ten free ports in a row, below those that the kernel hands out. The store answers on the first.
choose_port() {
    local next
    port=$((20000 + RANDOM % 1000 * 10))
    for next in {0..9}; do
        if (: <>"/dev/tcp/127.0.0.1/$((port + next))") 2>/dev/null; then
            choose_port
            return
        fi
    done
}
choose_port

stop_servers() {
    # A second signal, such as timeout sends, would otherwise cut this short.
    trap '' HUP INT TERM
    if [ ${#server_pids[@]} -gt 0 ]; then
        { kill -9 "${server_pids[@]}" || true; wait "${server_pids[@]}" || true; } 2>/dev/null
    fi
    rm -rf "$data" "${server_sockets[@]}"
}

# Makes a folder, $data, that lasts until this script ends.
make_data() {
    data=$(mktemp -d)
    trap stop_servers EXIT
}

# Runs a command until this script ends.
run_in_background() {
    "$@" &
    server_pids+=($!)
    trap stop_servers EXIT
}

# Runs a server until this script ends, and returns once the path in $2 answers.
start_server() {
    export TIERFS_TEST_STORE="$1 http://127.0.0.1:$port"
    run_in_background "${@:3}" >/dev/null
    curl --silent --output /dev/null --retry 60 --retry-all-errors --retry-delay 1 "http://127.0.0.1:$port$2"
}

# Ends the script with the message in $1, after the last lines of the servers' logs.
give_up() {
    tail --verbose --lines 20 "$data"/*.log >&2
    echo "$1" >&2
    exit 1
}

# A store made of several servers answers before it can store anything. This returns once it has stored an object.
await_writes() {
    local url=http://127.0.0.1:$port deadline=$((SECONDS + 120)) pid
    local put=(curl --silent --fail --output /dev/null --max-time 10 --request PUT --user test-access:test-secret-key
        --aws-sigv4 aws:amz:us-east-1:s3 --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD'
        --header 'Content-Type: application/octet-stream')
    while true; do
        # This fails if an earlier round made the bucket.
        "${put[@]}" --data '' "$url/ready" || true
        if "${put[@]}" --data ready "$url/ready/object"; then break; fi
        for pid in "${server_pids[@]}"; do
            kill -0 "$pid" 2>/dev/null || give_up "A server of $1 ended as it started."
        done
        [ $SECONDS -lt $deadline ] || give_up "Nothing could be written to $1 in two minutes."
        sleep 0.5
    done
    export TIERFS_TEST_STORE="$1 $url"
}

# Installs the program in $1, unless it is on PATH, from the conda-forge package in $3 into the folder in $2.
need_conda_program() {
    if ! command -v "$1" >/dev/null && [ ! -x "$2/bin/$1" ]; then
        command -v micromamba >/dev/null || { echo "Put $1, or micromamba to install it, on PATH." >&2 && exit 1; }
        micromamba create --yes --quiet --prefix "$2" --channel conda-forge "$3"
    fi
}

start_minio() {
    local prefix=$tierfs_build_cache/minio
    need_conda_program minio "$prefix" minio-server
    make_data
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

start_seaweedfs() {
    local prefix=$tierfs_build_cache/seaweedfs
    need_conda_program weed "$prefix" seaweedfs=4.18
    make_data
    cat >"$data/s3.json" <<END
{"identities": [{"name": "test", "actions": ["Admin"],
    "credentials": [{"accessKey": "test-access", "secretKey": "test-secret-key"}]}]}
END
    # No option moves these.
    server_sockets=(/tmp/seaweedfs-{s3-grpc-$((port + 1)),filer-grpc-$((port + 3))}.sock
        /tmp/seaweedfs-{volume-grpc-$((port + 5)),master-grpc-$((port + 7))}.sock)
    # The environment is emptied so that no AWS credentials or WEED_ settings in it reach the server.
    run_in_background env --ignore-environment --chdir "$data" PATH="$PATH:$prefix/bin" HOME="$data" TMPDIR="$data" \
        weed -logtostderr server -dir "$data" -ip 127.0.0.1 -ip.bind 127.0.0.1 \
        -s3 -s3.port "$port" -s3.port.grpc $((port + 1)) -s3.port.iceberg 0 -s3.config "$data/s3.json" \
        -s3.localSocket "$data/s3.sock" \
        -filer -filer.port $((port + 2)) -filer.port.grpc $((port + 3)) -filer.localSocket "$data/filer.sock" \
        -volume.port $((port + 4)) -volume.port.grpc $((port + 5)) -volume.max 100 -volume.minFreeSpace 100MiB \
        -master.port $((port + 6)) -master.port.grpc $((port + 7)) -master.peers none -master.telemetry=false \
        &>"$data/weed.log"
    # All buckets share their volumes. The master can lose track of a volume just made for a new bucket,
    # and writes to that bucket then fail.
    curl --silent --fail --output /dev/null --retry 60 --retry-all-errors --retry-delay 1 --retry-max-time 60 \
        --max-time 10 --request PUT --header 'Content-Type: application/json' \
        --data '{"locations": [{"locationPrefix": "/buckets/", "collection": "shared"}]}' \
        "http://127.0.0.1:$((port + 2))/etc/seaweedfs/filer.conf" || give_up "SeaweedFS could not be configured."
    await_writes seaweedfs
}

# Installing Ceph's packages would start and enable system services, theirs and those of what they depend on.
# So they are unpacked into the folder in $1, and only the libraries that they need are installed.
need_ceph() {
    local own=(ceph-base ceph-common ceph-mon ceph-osd radosgw librados2 libradosstriper1 librgw2) package depends
    if [ ! -f "$1/libraries" ]; then
        command -v apt-get >/dev/null || { echo "Ceph comes from Debian's packages, which takes apt." >&2 && exit 1; }
        echo "Unpacking Ceph into $1. This happens once." >&2
        rm -rf "$1"
        mkdir -p "$1/apt/lists/partial"
        # With package lists of its own, apt needs no root.
        local apt=(apt-get -qq -o "Dir::State::Lists=$1/apt/lists" -o "Dir::Cache=$1/apt")
        "${apt[@]}" update
        (cd "$1/apt" && "${apt[@]}" download "${own[@]}")
        for package in "$1"/apt/*.deb; do
            dpkg-deb --extract "$package" "$1"
            dpkg-deb --field "$package" Depends | tr , '\n' | awk '$1 ~ /^lib/ { print $1 }' >>"$1/apt/libraries"
        done
        sort -u "$1/apt/libraries" | grep -Ev '^lib(rados|rgw|rbd|ceph)' >"$1/apt/needed"
        mv "$1/apt/needed" "$1/libraries"
        rm -rf "$1/apt"
    fi
    mapfile -t depends <"$1/libraries"
    tierfs_need_packages "${depends[@]}"
}

# One monitor, one OSD and the S3 gateway. The OSD keeps its data in a sparse file, since tests leave
# more behind than fits in memory.
start_ceph() {
    local prefix=$tierfs_build_cache/ceph fsid lib monitor=v2:127.0.0.1:$((port + 1))
    mkdir -p "$tierfs_build_cache"
    (flock 9 && need_ceph "$prefix") 9>"$prefix.lock"
    make_data
    fsid=$(</proc/sys/kernel/random/uuid)
    lib=$(dirname "$prefix"/usr/lib/*/librados.so.2)
    mkdir "$data/mon" "$data/osd" "$data/gateway"
    cat >"$data/ceph.conf" <<END
[global]
fsid = $fsid
mon host = [$monitor]
public addr = 127.0.0.1
cluster addr = 127.0.0.1
ms bind msgr1 = false
ms bind port min = $((port + 2))
ms bind port max = $((port + 9))
auth cluster required = none
auth service required = none
auth client required = none
# The gateway insists on encryption otherwise, which takes keys.
ms mon client mode = crc
run dir = $data
crash dir = $data
keyring = $data/keyring
admin socket =
log file = $data/\$name.log
mon cluster log to file = false
plugin dir = $lib/ceph
erasure code dir = $lib/ceph/erasure-code
osd class dir = $lib/rados-classes
mon data = $data/mon
mon data avail crit = 0
paxos propose interval = 0.05
osd data = $data/osd
osd objectstore = bluestore
bluestore block size = 200G
osd memory target = 1G
osd pool default size = 1
osd pool default pg num = 4
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
rgw data = $data/gateway
rgw frontends = beast endpoint=127.0.0.1:$port
rgw thread pool size = 64
END
    local ceph=(env --ignore-environment PATH="$prefix/usr/bin:$PATH" LD_LIBRARY_PATH="$lib:$lib/ceph"
        CEPH_CONF="$data/ceph.conf")
    {
        "${ceph[@]}" monmaptool --create --fsid "$fsid" --addv a "[$monitor]" "$data/monmap" &&
            "${ceph[@]}" osdmaptool --createsimple 1 "$data/osdmap" &&
            "${ceph[@]}" ceph-mon --id a --mkfs --monmap "$data/monmap" --osdmap "$data/osdmap" &&
            "${ceph[@]}" ceph-osd --id 0 --mkfs --no-mon-config
    } &>"$data/output.log" || give_up "Ceph's cluster could not be made."
    {
        run_in_background "${ceph[@]}" ceph-mon --id a --foreground
        run_in_background "${ceph[@]}" ceph-osd --id 0 --foreground --no-mon-config
        "${ceph[@]}" timeout 60 radosgw-admin user create --uid test --display-name test --max-buckets 0 \
            --access-key test-access --secret-key test-secret-key
    } &>>"$data/output.log" || give_up "Ceph's user could not be made."
    run_in_background "${ceph[@]}" radosgw --foreground &>>"$data/output.log"
    await_writes ceph
}
