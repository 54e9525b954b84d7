# For a scrape job named kedge. docs/runbooks.md says what to do about each.
groups:
  - name: kedge
    rules:
      - alert: KedgeDown
        expr: up{job="kedge"} == 0 or absent(up{job="kedge"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "kedge does not answer, so nothing corrects drift."
      - alert: KedgeNotLooking
        expr: time() - kedge_last_pass_timestamp_seconds > 3600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "kedge has not checked {{ $labels.scope }} for an hour."
      - alert: KedgeClusterStuck
        expr: kedge_cluster_state{state=~"halted|blocked"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The cluster {{ $labels.cluster }} is {{ $labels.state }}."
      - alert: KedgeClusterDegraded
        expr: kedge_cluster_degraded == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A node, etcd or the API of the cluster {{ $labels.cluster }} is unhealthy."
      - alert: KedgeSnapshotOverdue
        expr: kedge_findings{kind="overdue"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A scheduled etcd snapshot of the cluster {{ $labels.cluster }} has not been taken."
      - alert: KedgeSnapshotsFailing
        expr: kedge_snapshots_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Snapshots of the cluster {{ $labels.cluster }} are not copied to S3, or one fails its check."
      - alert: KedgeSnapshotOldInS3
        expr: kedge_last_snapshot_timestamp_seconds - kedge_last_s3_snapshot_timestamp_seconds > 2 * 86400
        for: 1h
        labels: {severity: critical}
        annotations:
          summary: "The newest good snapshot of the cluster {{ $labels.cluster }} in S3 is over two days behind."
      - alert: KedgeUnreadable
        expr: kedge_findings{kind="unreadable"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "kedge cannot read all of {{ or $labels.cluster `Proxmox` }}."
      - alert: KedgeCommitRejected
        expr: kedge_commit_rejected == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The newest commit is not applied."
      - alert: KedgeGitUnreachable
        expr: kedge_git_reachable == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "kedge cannot fetch, and enforces the last good commit."
      - alert: KedgeDriftRemains
        expr: sum by (instance, cluster) (kedge_changes{cause="drift"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Drift in {{ or $labels.cluster `Proxmox` }} has not been corrected."
      - alert: KedgeFighting
        expr: sum by (instance, cluster) (max_over_time(kedge_changes{waits="fight"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Something keeps undoing a correction in {{ or $labels.cluster `Proxmox` }}."
      - alert: KedgeAwaitsPerson
        expr: sum by (instance, cluster) (kedge_changes{waits=~"approval|person"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A change in {{ or $labels.cluster `Proxmox` }} waits for a person."
      - alert: KedgeRuleBroken
        expr: kedge_broken_rules > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "An HA rule does not hold."
      - alert: KedgePaused
        expr: kedge_paused == 1 or kedge_cluster_paused == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "kedge has been paused for a day{{ with $labels.cluster }} in {{ . }}{{ end }}."
      - alert: KedgeJournalUnwritable
        expr: kedge_journal_writable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "kedge cannot write its journal."
      - alert: KedgeUndelivered
        expr: increase(kedge_undelivered_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages to {{ $labels.target }} were lost."
