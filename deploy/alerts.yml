# Prometheus alerting rules for `batchproc serve`. They need its admin port's /metrics to be scraped.
groups:
  - name: batchproc
    rules:
      - alert: BatchprocLosingData
        expr: increase(batchproc_dropped_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.signal }} for {{ $labels.destination }} were lost: {{ $labels.error_type }}"

      - alert: BatchprocDiscardingDeadLetters
        expr: increase(batchproc_dead_letters_discarded_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Dead letters for {{ $labels.destination }} were deleted for space or age"

      - alert: BatchprocHasDeadLetters
        expr: batchproc_store_dead_letters > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} refused some {{ $labels.signal }}; see batchproc spool list"

      - alert: BatchprocBacklogStranded
        expr: batchproc_stranded_records > 0
        labels: {severity: warning}
        annotations:
          summary: "A former destination's backlog will expire unsent; see batchproc status"

      - alert: BatchprocBacklogGrowing
        expr: batchproc_backlog_age_seconds > 120 and deriv(batchproc_backlog_size_bytes[10m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.signal }} arrive faster than {{ $labels.destination }} takes them"

      - alert: BatchprocDestinationFailing
        expr: batchproc_destination_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} is not taking {{ $labels.signal }}; see batchproc status"

      - alert: BatchprocStoreFilling
        expr: batchproc_store_used_bytes >= 0.8 * batchproc_store_capacity_bytes
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The store for {{ $labels.signal }} to {{ $labels.destination }} is four fifths full"

      - alert: BatchprocRefusingClients
        expr: increase(batchproc_requests_total{outcome=~"store_full|busy|unauthenticated"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Clients' requests are being refused: {{ $labels.outcome }}"
