{{- if eq .Values.autoscaling "backlog" }}
{{- $name := printf "%s-metrics" (include "guildry.name" .) }}
{{- $self := list . "operator" }}
{{- $api := "v1beta1.external.metrics.k8s.io" }}
{{- with lookup "apiregistration.k8s.io/v1" "APIService" "" $api }}
{{- $owner := printf "%s/%s" (dig "spec" "service" "namespace" "" .) (dig "spec" "service" "name" "" .) }}
{{- if ne $owner (printf "%s/%s" $.Release.Namespace $name) }}
{{- fail (printf "A cluster has one provider of external.metrics.k8s.io, and here it is the Service %s. Set autoscaling=adapter to scale on backlog through that provider, or autoscaling=cpu to scale on CPU" $owner) }}
{{- end }}
{{- end }}
{{- $certificate := include "guildry.metricsCertificate" . }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-tls
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guildry.labels" $self | nindent 4 }}
data: {{ $certificate }}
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
    - {name: https, port: 443, targetPort: 8443}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: {{ $api }}
  labels: {{- include "guildry.labels" $self | nindent 4 }}
spec:
  group: external.metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: {{ .Release.Namespace | quote }}, name: {{ $name }}, port: 443}
  caBundle: {{ fromJson $certificate | dig "ca.crt" "" }}
---
# Lets the operator read the authority by which it recognises the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{- include "guildry.labels" $self | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects:
  - {kind: ServiceAccount, name: {{ include "guildry.name" . }}-operator, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
