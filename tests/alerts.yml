# For `promtool test rules`: the alerts fire on trouble, and only on trouble.
rule_files: [../config/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tierfs_reader_wait_duration_seconds_sum{instance="starved"}', values: 0+120x30}
      - {series: 'tierfs_reader_wait_duration_seconds_sum{instance="fed"}', values: 0+6x30}
      - {series: 'tierfs_drain_stuck_files{instance="stuck", state="conflict"}', values: 1x30}
      - {series: 'tierfs_drain_stuck_files{instance="blip", state="failing"}', values: 0x25 1x4}
      - {series: 'tierfs_skipped_checkpoints_total{instance="slow"}', values: 0x10 2x19}
      - {series: 'tierfs_skipped_checkpoints_total{instance="caught-up"}', values: 5x30}
      - {series: 'tierfs_skipped_checkpoints_total{instance="remounted"}', values: 5x10 0x19}
      - {series: 'tierfs_called_off_checkpoints_total{instance="abandoned"}', values: 0x10 1x19}
      - {series: 'tierfs_called_off_checkpoints_total{instance="fed"}', values: 1x30}
      - {series: 'tierfs_daemon_restarts_total{instance="crashing"}', values: 0+1x30}
      - {series: 'tierfs_daemon_restarts_total{instance="upgraded"}', values: 0x10 1x19}
      - {series: 'tierfs_problems{instance="expired", kind="credentials_refused"}', values: 0x20 1x9}
      - {series: 'tierfs_problems{instance="rotating", kind="credentials_refused"}', values: 0x28 1x1}
      - {series: 'tierfs_problems{instance="crowded", kind="disk_full"}', values: 1x30}
      - {series: 'tierfs_problems{instance="fed", kind="disk_full"}', values: 0x30}
      - {series: 'tierfs_peers{instance="fed", state="up"}', values: 3x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="TierfsReadersStarved", instance="starved"}', value: 1}
          - {labels: '{alertname="TierfsCheckpointsSkipped", instance="slow"}', value: 1}
          - {labels: '{alertname="TierfsCheckpointCalledOff", instance="abandoned"}', value: 1}
          - {labels: '{alertname="TierfsUploadsStuck", instance="stuck"}', value: 1}
          - {labels: '{alertname="TierfsDaemonRestarting", instance="crashing"}', value: 1}
          - {labels: '{alertname="TierfsCredentialsRefused", instance="expired"}', value: 1}
          - {labels: '{alertname="TierfsDiskFull", instance="crowded"}', value: 1}
