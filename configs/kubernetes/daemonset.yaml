# One millrace on each node labelled millrace.io/ingest=true. Routers spread
# exporters over those nodes by ECMP; see docs/deployment.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: millrace
data:
  millrace.toml: |
    version = 1
    interface = "eth0"
    tiles = 2

    # 198.18.0.100 is the address that the nodes share. Every node picks the
    # same collector for an exporter, so a change of path does not move it.
    [[flow]]
    name = "ipfix"
    rule = "udp:198.18.0.100:4739"
    outputs = ["udp:198.18.2.10:4740+198.18.2.11:4740,keep-source"]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: millrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: millrace
  minReadySeconds: 10
  updateStrategy:
    type: RollingUpdate
    # Two pods on one node could not both take a port.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: millrace
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      nodeSelector:
        millrace.io/ingest: "true"
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      containers:
        - name: millrace
          image: millrace:latest # build configs/docker/Dockerfile, and name your registry here
          args:
            - run
            - --config=/etc/millrace/millrace.toml
            - --metrics=[$(NODE_IP)]:9464
            - --user=65534:65534
            - --log-format=json
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            failureThreshold: 1
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            failureThreshold: 3
          # Whole CPUs, and limits equal to requests, let the static CPU manager
          # give the pod its own: one for each tile, and two for outputs.
          resources:
            requests: {cpu: "4", memory: 1Gi}
            limits: {cpu: "4", memory: 1Gi}
            # For mlx5, also request a device plugin's share of /dev/infiniband.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              # The last three are given up after start.
              add: [NET_RAW, NET_ADMIN, NET_BIND_SERVICE, IPC_LOCK, BPF, PERFMON, SETUID, SETGID]
          volumeMounts:
            - {name: config, mountPath: /etc/millrace, readOnly: true}
      volumes:
        - name: config
          configMap: {name: millrace}
