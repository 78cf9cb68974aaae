# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: one packet lost to overload alerts, but old losses and bad packets do not
    interval: 1m
    input_series:
      - series: 'millrace_rx_drops_total{instance="a",reason="xdp_ring"}'
        values: 7x5 8x5
      - series: 'millrace_rx_drops_total{instance="a",reason="malformed"}'
        values: 0+9x11
    alert_rule_test:
      - {alertname: MillraceDropping, eval_time: 5m}
      - alertname: MillraceDropping
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, reason: xdp_ring, severity: critical}
            exp_annotations: {summary: "a is losing packets to overload (xdp_ring)"}

  - name: only a steady share of bad packets alerts
    interval: 1m
    input_series:
      - series: 'millrace_rx_packets_total{instance="a",tile="0"}'
        values: 0+5000x20
      - series: 'millrace_rx_packets_total{instance="a",tile="1"}'
        values: 0+5000x20
      - series: 'millrace_rx_drops_total{instance="a",reason="fragment"}'
        values: 0+11x20
      - series: 'millrace_rx_drops_total{instance="a",reason="malformed"}'
        values: 0+9x20
      - series: 'millrace_rx_drops_total{instance="a",reason="xdp_ring"}'
        values: 0+500x20
    alert_rule_test:
      - {alertname: MillraceRejecting, eval_time: 5m}
      - alertname: MillraceRejecting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, reason: fragment, severity: warning}
            exp_annotations: {summary: "a rejects over 0.1% of its packets (fragment)"}

  - name: an output loses packets
    interval: 1m
    input_series:
      - series: 'millrace_output_drops_total{instance="a",output="json",reason="queue_full"}'
        values: 0 0 0 40
    alert_rule_test:
      - {alertname: MillraceOutputDropping, eval_time: 2m}
      - alertname: MillraceOutputDropping
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, output: json, reason: queue_full, severity: critical}
            exp_annotations: {summary: "a is losing packets for json (queue_full)"}

  - name: one missed scrape is forgiven
    interval: 1m
    input_series:
      - series: 'up{instance="a",job="millrace"}'
        values: 1 0 1 0 0
      - series: 'up{instance="b",job="other"}'
        values: 0x4
    alert_rule_test:
      - {alertname: MillraceDown, eval_time: 1m}
      - alertname: MillraceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, job: millrace, severity: critical}
            exp_annotations: {summary: "a does not answer"}

  - name: the device stays lost
    interval: 1m
    input_series:
      - series: 'millrace_port_degraded{instance="a",interface="eth1"}'
        values: 0 1 0 1 1
      - series: 'millrace_port_degraded{instance="a",interface="eth0"}'
        values: 0x4
    alert_rule_test:
      - {alertname: MillraceDegraded, eval_time: 1m}
      - alertname: MillraceDegraded
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, interface: eth1, severity: critical}
            exp_annotations: {summary: "a has lost the device of eth1"}

  - name: one port's link stays down
    interval: 1m
    input_series:
      - series: 'millrace_port_link_up{instance="a",interface="eth0"}'
        values: 1 0 1 0 0
      - series: 'millrace_port_link_up{instance="a",interface="eth1"}'
        values: 1x4
    alert_rule_test:
      - {alertname: MillraceLinkDown, eval_time: 1m}
      - alertname: MillraceLinkDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, interface: eth0, severity: critical}
            exp_annotations: {summary: "a has no link on eth0"}

  - name: a tile stalls
    interval: 1m
    input_series:
      - series: 'millrace_tile_stalled{instance="a",tile="3"}'
        values: 0 1
    alert_rule_test:
      - {alertname: MillraceTileStalled, eval_time: 0m}
      - alertname: MillraceTileStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {instance: a, tile: "3", severity: critical}
            exp_annotations: {summary: "Tile 3 of a has stopped polling"}

  - name: one tile is nearly full
    interval: 1m
    input_series:
      - series: 'millrace_tile_busy_seconds_total{instance="a",tile="0"}'
        values: 0+57x20
      - series: 'millrace_tile_busy_seconds_total{instance="a",tile="1"}'
        values: 0+50x20
    alert_rule_test:
      - {alertname: MillraceTileBusy, eval_time: 5m}
      - alertname: MillraceTileBusy
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, tile: "0", severity: warning}
            exp_annotations: {summary: "Tile 0 of a is over 90% busy"}

  - name: a reload fails
    interval: 1m
    input_series:
      - series: 'millrace_config_stale{instance="a"}'
        values: 0 1x9
    alert_rule_test:
      - {alertname: MillraceConfigStale, eval_time: 4m}
      - alertname: MillraceConfigStale
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a is not running what its file says; see its log"}

  - name: collectors fail their probes, and what is left out on purpose is no loss
    interval: 1m
    input_series:
      - series: 'millrace_output_up{instance="a",output="pool",destination="x:1"}'
        values: 1 0x9
      - series: 'millrace_output_up{instance="a",output="pool",destination="y:1"}'
        values: 1x10
      - series: 'millrace_output_up{instance="a",output="udp:z:1"}'
        values: 1 0x9
      - series: 'millrace_output_skipped_total{instance="a",output="pool",reason="rate"}'
        values: 0+900x10
    alert_rule_test:
      - {alertname: MillraceOutputDropping, eval_time: 5m}
      - {alertname: MillraceCollectorDown, eval_time: 1m}
      - alertname: MillraceCollectorDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, output: pool, destination: "x:1", severity: critical}
            exp_annotations: {summary: "a gets no answer to its probe of x:1 in pool"}
          - exp_labels: {instance: a, output: "udp:z:1", severity: critical}
            exp_annotations: {summary: "a gets no answer to its probe of udp:z:1"}

  - name: a port discards one frame, and pauses steadily
    interval: 1m
    input_series:
      - series: 'millrace_port_discards_total{instance="a",interface="eth0"}'
        values: 7x5 8x5
      - series: 'millrace_port_pause_frames_total{instance="a",interface="eth0",direction="sent"}'
        values: 0+600x20
      - series: 'millrace_port_pause_frames_total{instance="a",interface="eth0",direction="received"}'
        values: 0+6x20
    alert_rule_test:
      - {alertname: MillracePortDiscarding, eval_time: 5m}
      - alertname: MillracePortDiscarding
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, interface: eth0, severity: critical}
            exp_annotations: {summary: "Port eth0 of a is itself discarding frames"}
      - {alertname: MillracePortPausing, eval_time: 5m}
      - alertname: MillracePortPausing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a, interface: eth0, direction: sent, severity: warning}
            exp_annotations: {summary: "Port eth0 of a has sent pause frames for ten minutes"}
