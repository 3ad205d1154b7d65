# Prometheus rules. The first expects the scrape job to be called quantwire.
groups:
  - name: quantwire
    rules:
      - alert: QuantwireDown
        expr: up{job="quantwire"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped. /metrics needs the API key."}
      - alert: QuantwireInternalErrors
        # A series of errors begins with its first one, which increase() alone would miss.
        expr: >-
          increase(quantwire_errors_total{code="internal"}[10m]) > 0
          or (quantwire_errors_total{code="internal"} unless quantwire_errors_total{code="internal"} offset 10m)
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.op }} has met a bug. The log has its traceback."}
      - alert: QuantwireRefusingCalls
        expr: >-
          sum by (instance) (rate(quantwire_errors_total{code="unavailable"}[5m]))
          > 0.01 * sum by (instance) (rate(quantwire_calls_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} answers over 1% of calls with 503. Add memory or replicas."}
      - alert: QuantwireSlowCalls
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(quantwire_call_seconds_bucket[5m]))) > 3
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of calls to {{ $labels.instance }} take more than 3 s, uploads included."}
      - alert: QuantwireQueueing
        expr: >-
          sum by (instance) (rate(quantwire_queue_seconds_sum[5m]))
          > 0.5 + sum by (instance) (rate(quantwire_compute_seconds_sum[5m]))
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Calls to {{ $labels.instance }} wait longer than they compute. Add replicas."}
      - alert: QuantwireMemoryFull
        expr: quantwire_inflight_bytes > 0.9 * quantwire_inflight_limit_bytes or quantwire_waiting_calls > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Calls to {{ $labels.instance }} fill --max-inflight-bytes."}
      - alert: QuantwireOnTheReference
        expr: quantwire_backend{backend="reference"}
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has fallen back on slow kernels. /readyz says why."}
      - alert: QuantwireKeepsCompiling
        expr: increase(quantwire_compiles_total[10m]) > 0
        for: 1h
        labels: {severity: info}
        annotations: {summary: "Calls to {{ $labels.instance }} keep compiling kernels. Make those chains pipelines."}
      - alert: QuantwireReloadFailed
        expr: quantwire_reload_failed == 1
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has kept its old pipelines and keys, and would not start again."}
      - alert: QuantwireRestarts
        expr: >-
          increase(quantwire_replaced_workers_total[30m]) > 0
          or changes(process_start_time_seconds{job="quantwire"}[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: "Processes of {{ $labels.instance }} are dying."}
