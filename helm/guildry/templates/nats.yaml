{{- if not .Values.nats.url }}
{{- $name := printf "%s-nats" (include "guildry.name" .) }}
{{- $self := list . "nats" }}
{{- $replicas := int .Values.nats.replicas }}
{{- $clustered := gt $replicas 1 }}
{{- /* A server that joins a cluster deletes the streams it had alone, so the two never share a volume. nats-hook.yaml has the data moved. */}}
{{- $volume := ternary "replica" "data" $clustered }}
{{- /* Nor a ConfigMap: where the hook is skipped, it changes although the StatefulSet can't, and three servers would each restart alone. */}}
{{- $config := ternary (printf "%s-cluster" $name) $name $clustered }}
{{- $tlsSecret := include "guildry.natsTlsSecret" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $config }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guildry.labels" $self | nindent 4 }}
data:
  nats.conf: | {{- include "guildry.natsConfig" . | nindent 4 }}
  run-nats.sh: | {{- .Files.Get "run-nats.sh" | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guildry.labels" $self | nindent 4 }}
spec:
  selector: {{- include "guildry.selector" $self | nindent 4 }}
  ports:
    - {name: client, port: 4222, targetPort: 4222}
{{- if $clustered }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guildry.labels" $self | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "guildry.selector" $self | nindent 4 }}
  ports:
    - {name: cluster, port: 6222}
---
{{ include "guildry.disruptionBudget" $self }}
{{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guildry.labels" $self | nindent 4 }}
spec:
  replicas: {{ $replicas }}
  {{- if $clustered }}
  minReadySeconds: 15 # time to catch up before a rollout takes the next server
  {{- end }}
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "guildry.selector" $self | nindent 6 }}
  template:
    metadata:
      # No version label: a new Guildry is no reason to restart NATS.
      labels: {{- include "guildry.selector" $self | nindent 8 }}
      annotations:
        checksum/config: {{ print (include "guildry.natsConfig" .) (.Files.Get "run-nats.sh") | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      {{- include "guildry.pod" $self | nindent 6 }}
      containers:
        - name: nats
          image: {{ quote .Values.nats.image }}
          command: [sh, /etc/nats-config/run-nats.sh, /run/nats, /data, nats-server]
          args: [--config, /etc/nats-config/nats.conf]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            # By default, Go lets the heap double between collections.
            - {name: GOGC, value: "50"}
            {{- if $tlsSecret }}
            - {name: RELOAD_ON, value: /etc/nats-tls/tls.crt}
            {{- end }}
            {{- if $clustered }}
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: {{ $name }}-keys, key: route-password}}}
            # NATS reads a variable's value as configuration, hence the inner quotes.
            - {name: ROUTE_PASSWORD, value: '"$(PASSWORD)"'}
            {{- range until $replicas }}
            - name: ROUTE_{{ . }}
              value: '"nats://route:$(PASSWORD)@{{ $name }}-{{ . }}.{{ $name }}-peers.{{ $.Release.Namespace }}.svc:6222"'
            {{- end }}
            {{- end }}
          ports:
            - {name: client, containerPort: 4222}
            {{- if $clustered }}
            - {name: cluster, containerPort: 6222}
            {{- end }}
          {{- if $clustered }}
          # No client reaches a server that isn't ready, and none is while the data of a lone server is moved in.
          startupProbe:
            exec: {command: [sh, -c, "test ! -e /etc/nats-move/moving"]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 2000000000
          {{- end }}
          # NATS opens this port once its streams are recovered.
          readinessProbe:
            tcpSocket: {port: client}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson .Values.nats.resources }}
          {{- include "guildry.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats-config}
            - {name: {{ $volume }}, mountPath: /data}
            - {name: scratch, mountPath: /run/nats}
            {{- if $clustered }}
            - {name: move, mountPath: /etc/nats-move}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: tls, mountPath: /etc/nats-tls}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {medium: Memory}}
        {{- if $clustered }}
        - {name: move, configMap: {name: {{ $name }}-move, optional: true}}
        {{- end }}
        - name: config
          projected:
            sources:
              - configMap: {name: {{ $config }}}
              # The operator makes this Secret when it first starts. NATS gets only the public part.
              - secret: {name: {{ $name }}-keys, items: [{key: trust.conf, path: trust.conf}]}
        {{- with $tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
  volumeClaimTemplates:
    - metadata: {name: {{ $volume }}}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ .Values.nats.storage.size }}}}
        {{- with .Values.nats.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
{{- end }}
