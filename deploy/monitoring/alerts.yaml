# Prometheus alerting rules. Name this file under `rule_files`, and scrape inferlane as the job
# "inferlane". The thresholds are starting points.
groups:
  - name: inferlane
    rules:
      - alert: InferlaneDown
        expr: up{job="inferlane"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: InferlaneModelErrors
        expr: |
          sum by (model, version) (rate(nv_inference_request_failure{reason=~"BACKEND|OTHER"}[5m]))
          > 0.05 * sum by (model, version) (rate(nv_inference_request_success[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Version {{ $labels.version }} of {{ $labels.model }} fails over 5% of its requests"

      - alert: InferlaneRequestsRejected
        expr: sum by (model) (rate(nv_inference_request_failure{reason="REJECTED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} refuses requests, since its queue is full or they time out"

      - alert: InferlaneSlowRequests
        expr: |
          histogram_quantile(0.99,
            sum by (model, le) (rate(inferlane_request_duration_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred requests to {{ $labels.model }} takes over 5 s"

      - alert: InferlaneWorkersCrashing
        expr: sum by (model, version) (increase(inferlane_worker_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The workers of {{ $labels.model }} keep dying"

      - alert: InferlaneLoadsFailing
        expr: increase(inferlane_model_loads_total{outcome="failed"}[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Models fail to load on demand on {{ $labels.instance }}"

      - alert: InferlaneLogDropsLines
        expr: increase(inferlane_log_dropped_lines_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The log's destination does not keep up with {{ $labels.instance }}"
