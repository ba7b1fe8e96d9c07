groups:
  - name: dujour
    rules:
      # The first two rules report the alerts of `dujour status`. The others watch requests as they are served.
      - alert: DujourNeedsAttention
        expr: max by (code, severity) (dujour_alerts{code!="stale_day"}) > 0
        for: 5m
        annotations:
          summary: "dujour has the alert {{ $labels.code }}. `dujour status` shows its remedy."

      - alert: DujourStaleDay
        expr: max(dujour_alerts{code="stale_day"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: No daily run has finished for yesterday. See Airflow and `dujour status`.

      - alert: DujourFallbacks
        # The cold-start fallback for new users is not a failure, so its reason codes are excluded.
        expr: >-
          sum(rate(dujour_lists_total{reason_code=~"no_release|feature_store_unavailable|model_failed"}[10m]))
          / sum(rate(dujour_lists_total[10m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of lists are popularity fallbacks caused by a failure. Run `dujour doctor`.

      - alert: DujourErrors
        expr: >-
          sum(rate(dujour_request_seconds_count{status=~"5..", route=~"/v1/.*"}[5m]))
          / sum(rate(dujour_request_seconds_count{route=~"/v1/.*"}[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 1% of requests fail. See the API's log.

      - alert: DujourUnloggedLists
        expr: sum(increase(dujour_unlogged_lists_total[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Impressions are being dropped, because the journal is unavailable. Check Redis or the disk.

      - alert: DujourDown
        expr: absent(up{job="dujour"} == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Prometheus cannot scrape any API server. Check that one is running, and that the metrics key is valid.
