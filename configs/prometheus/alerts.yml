# docs/metrics.md says what to do about each reason. MillraceDown expects the
# scrape job to be named millrace.
groups:
  - name: millrace
    rules:
      - alert: MillraceDropping
        expr: increase(millrace_rx_drops_total{reason=~"out_of_buffer|xdp_ring|socket_buffer"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is losing packets to overload ({{ $labels.reason }})"

      # A few bad packets are normal on an open port.
      - alert: MillraceRejecting
        expr: |
          rate(millrace_rx_drops_total{reason!~"out_of_buffer|xdp_ring|socket_buffer"}[5m])
            > ignoring (reason) group_left 0.001 * sum without (tile) (rate(millrace_rx_packets_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejects over 0.1% of its packets ({{ $labels.reason }})"

      - alert: MillraceOutputDropping
        expr: increase(millrace_output_drops_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is losing packets for {{ $labels.output }} ({{ $labels.reason }})"

      - alert: MillraceCollectorDown
        expr: millrace_output_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gets no answer to its probe of {{ with $labels.destination }}{{ . }} in {{ end }}{{ $labels.output }}"

      - alert: MillracePortDiscarding
        expr: increase(millrace_port_discards_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Port {{ $labels.interface }} of {{ $labels.instance }} is itself discarding frames"

      # The switch then holds the traffic back, and may drop it where we cannot count.
      - alert: MillracePortPausing
        expr: rate(millrace_port_pause_frames_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Port {{ $labels.interface }} of {{ $labels.instance }} has {{ $labels.direction }} pause frames for ten minutes"

      - alert: MillraceDown
        expr: up{job="millrace"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer"

      - alert: MillraceDegraded
        expr: millrace_port_degraded == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost the device of {{ $labels.interface }}"

      - alert: MillraceLinkDown
        expr: millrace_port_link_up{interface!=""} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no link on {{ $labels.interface }}"

      - alert: MillraceTileStalled
        expr: millrace_tile_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: "Tile {{ $labels.tile }} of {{ $labels.instance }} has stopped polling"

      - alert: MillraceTileBusy
        expr: rate(millrace_tile_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Tile {{ $labels.tile }} of {{ $labels.instance }} is over 90% busy"

      - alert: MillraceConfigStale
        expr: millrace_config_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not running what its file says; see its log"
