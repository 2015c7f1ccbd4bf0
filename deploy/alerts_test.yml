# For `promtool test rules`. Each alert is quiet at first, and then fires.
rule_files: [alerts.yml]
tests:
  - name: LosingData
    interval: 1m
    input_series:
      - {series: 'batchproc_dropped_total{signal="traces", destination="d", error_type="expired"}', values: 0+0x9 1+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: BatchprocLosingData}
      - eval_time: 11m
        alertname: BatchprocLosingData
        exp_alerts:
          - exp_labels: {severity: critical, signal: traces, destination: d, error_type: expired}
            exp_annotations: {summary: "traces for d were lost: expired"}

  - name: DiscardingDeadLetters
    interval: 1m
    input_series:
      - {series: 'batchproc_dead_letters_discarded_total{signal="traces", destination="d"}', values: 0+0x9 1+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: BatchprocDiscardingDeadLetters}
      - eval_time: 11m
        alertname: BatchprocDiscardingDeadLetters
        exp_alerts:
          - exp_labels: {severity: critical, signal: traces, destination: d}
            exp_annotations: {summary: "Dead letters for d were deleted for space or age"}

  - name: HasDeadLetters
    interval: 1m
    input_series:
      - {series: 'batchproc_store_dead_letters{signal="traces", destination="d"}', values: 0+0x9 3+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: BatchprocHasDeadLetters}
      - eval_time: 11m
        alertname: BatchprocHasDeadLetters
        exp_alerts:
          - exp_labels: {severity: warning, signal: traces, destination: d}
            exp_annotations: {summary: "d refused some traces; see batchproc spool list"}

  - name: BacklogGrowing
    interval: 1m
    input_series:
      - {series: 'batchproc_backlog_age_seconds{signal="traces", destination="d"}', values: 600+0x59}
      - {series: 'batchproc_backlog_size_bytes{signal="traces", destination="d"}', values: 9000-100x19 7000+500x39}
    alert_rule_test:
      - {eval_time: 19m, alertname: BatchprocBacklogGrowing}
      - eval_time: 45m
        alertname: BatchprocBacklogGrowing
        exp_alerts:
          - exp_labels: {severity: warning, signal: traces, destination: d}
            exp_annotations: {summary: "traces arrive faster than d takes them"}

  - name: DestinationFailing
    interval: 1m
    input_series:
      - {series: 'batchproc_destination_failing{signal="traces", destination="d"}', values: 0 1 1 1 0 1+0x9}
    alert_rule_test:
      - {eval_time: 8m, alertname: BatchprocDestinationFailing}
      - eval_time: 11m
        alertname: BatchprocDestinationFailing
        exp_alerts:
          - exp_labels: {severity: warning, signal: traces, destination: d}
            exp_annotations: {summary: "d is not taking traces; see batchproc status"}

  - name: StoreFilling
    interval: 1m
    input_series:
      - {series: 'batchproc_store_used_bytes{signal="traces", destination="d"}', values: 0+50x19}
      - {series: 'batchproc_store_capacity_bytes{signal="traces", destination="d"}', values: 1000+0x19}
    alert_rule_test:
      - {eval_time: 15m, alertname: BatchprocStoreFilling}
      - eval_time: 19m
        alertname: BatchprocStoreFilling
        exp_alerts:
          - exp_labels: {severity: critical, signal: traces, destination: d}
            exp_annotations: {summary: "The store for traces to d is four fifths full"}

  - name: RefusingClients
    interval: 1m
    input_series:
      - {series: 'batchproc_requests_total{outcome="store_full"}', values: 0 5+0x9 10+5x19}
    alert_rule_test:
      - {eval_time: 10m, alertname: BatchprocRefusingClients}
      - eval_time: 20m
        alertname: BatchprocRefusingClients
        exp_alerts:
          - exp_labels: {severity: critical, outcome: store_full}
            exp_annotations: {summary: "Clients' requests are being refused: store_full"}

  - name: BacklogStranded
    interval: 1m
    input_series:
      - {series: batchproc_stranded_records, values: 0+0x9 5+0x9}
    alert_rule_test:
      - {eval_time: 9m, alertname: BatchprocBacklogStranded}
      - eval_time: 11m
        alertname: BatchprocBacklogStranded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A former destination's backlog will expire unsent; see batchproc status"}
