# A cache group of three nodes over MinIO, to try out. Nothing is published outside its network.
#     docker compose -f docker/compose.yaml up --build --detach
#     docker compose -f docker/compose.yaml exec node1 tierfs status /mnt/data --group
name: tierfs

x-node: &node
  image: tierfs
  pull_policy: never
  command: [mount, "s3://data", /mnt/data]
  environment:
    AWS_ACCESS_KEY_ID: example
    AWS_SECRET_ACCESS_KEY: example-secret
    AWS_EC2_METADATA_DISABLED: "true"
    TIERFS_ENDPOINT_URL: http://minio:9000
    TIERFS_ETCD: http://etcd:2379
    TIERFS_GROUP_SECRET_FILE: /shared/secret
    TIERFS_CACHE_SIZE: 10GiB
    TIERFS_METRICS: 0.0.0.0:7421
  devices: [/dev/fuse]
  cap_add: [SYS_ADMIN]
  security_opt: ["apparmor:unconfined"]
  volumes: ["shared:/shared:ro"]
  restart: on-failure
  # It uploads what is pending before it exits.
  stop_grace_period: 5m
  depends_on:
    setup: {condition: service_completed_successfully}
    minio: {condition: service_started}
    etcd: {condition: service_started}

services:
  setup:
    image: tierfs
    build: {context: .., dockerfile: docker/Dockerfile}
    entrypoint: [sh, -c, "mkdir -p /store/data && { [ -e /shared/secret ] || tierfs secret /shared/secret; }"]
    volumes: ["shared:/shared", "store:/store"]
  minio:
    image: ${MINIO_IMAGE:-quay.io/minio/minio}
    command: [server, /store]
    environment: {MINIO_ROOT_USER: example, MINIO_ROOT_PASSWORD: example-secret}
    volumes: ["store:/store"]
    depends_on:
      setup: {condition: service_completed_successfully}
  etcd:
    image: ${ETCD_IMAGE:-quay.io/coreos/etcd:v3.5.21}
    command: [etcd, "--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=http://etcd:2379"]
  node1: *node
  node2: *node
  node3: *node

volumes:
  shared:
  store:
