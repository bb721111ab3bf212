# Prometheus alert rules for `tierfs mount --metrics`. List this file under `rule_files`.
groups:
  - name: tierfs
    rules:
      - alert: TierfsReadersStarved
        expr: rate(tierfs_reader_wait_duration_seconds_sum[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Readers on {{ $labels.instance }} keep waiting for data"
          description: "Run `tierfs profile` there. Warm the dataset, or give it more cache."

      - alert: TierfsStoreUnreachable
        expr: tierfs_store_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.source }}"
          description: "Cached files are still served. Run `tierfs doctor` on the mount."

      - alert: TierfsCredentialsRefused
        expr: tierfs_problems{kind="credentials_refused"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A store refuses the credentials of {{ $labels.instance }}"
          description: "Only cached files can be read, and nothing uploads. Renew them, and run `tierfs reload`."

      - alert: TierfsDiskFull
        expr: tierfs_problems{kind="disk_full"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "A cache or staging disk of {{ $labels.instance }} is full"
          description: "Nothing is cached there, and writes may fail. `tierfs status` names the disk."

      - alert: TierfsUploadsStuck
        expr: tierfs_drain_stuck_files > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has uploads that cannot go ({{ $labels.state }})"
          description: "Their only copy is on that node. See `tierfs uploads`."

      - alert: TierfsDrainBehind
        expr: tierfs_drain_oldest_age_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A write on {{ $labels.instance }} has waited half an hour for the store"
          description: "Checkpoints come faster than the store takes them."

      - alert: TierfsCheckpointsSkipped
        expr: increase(tierfs_skipped_checkpoints_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} skips checkpoints, because they come faster than the store takes them"
          description: "Losing that node would lose more than one save. Save less often, or give it a faster uplink."

      - alert: TierfsCheckpointCalledOff
        expr: increase(tierfs_called_off_checkpoints_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has called off a checkpoint, because a node was lost with some of its files"
          description: "The previous checkpoint stays. `tierfs uploads` names the commit marker and the node."

      - alert: TierfsDamageFound
        expr: increase(tierfs_damage_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found damaged data ({{ $labels.found }})"
          description: "See its log, and run `tierfs verify --repair`."

      - alert: TierfsDiskFailed
        expr: tierfs_cache_failed_disks > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has dropped a cache disk"
          description: "Replace the disk and mount again."

      - alert: TierfsDaemonRestarting
        expr: increase(tierfs_daemon_restarts_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.instance }} keeps being replaced"
          description: "Programs pause each time. Its log gives the reasons."

      - alert: TierfsPeerDown
        expr: tierfs_peers{state!="up"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has peers that are {{ $labels.state }}"
          description: "A lost writer holds back markers and deletes. See `tierfs status --group`."
