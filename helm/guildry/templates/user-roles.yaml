{{- $name := include "guildry.name" . }}
{{- $labels := include "guildry.labels" (list . "access") }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels: {{- $labels | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [guildry.dev], resources: [guilds, agents, guilds/status, agents/status], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels: {{- $labels | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [guildry.dev]
    resources: [guilds, agents]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- if not .Values.nats.url }}
---
# What `guildry send` needs to reach NATS from outside the cluster. NATS still asks for a login.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-connect
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $name }}-nats], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - apiGroups: [""]
    resources: [pods/portforward]
    resourceNames: [{{ range until (int .Values.nats.replicas) }}{{ $name }}-nats-{{ . }}, {{ end }}]
    verbs: [get, create]
{{- end }}
