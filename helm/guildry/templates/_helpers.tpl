{{/* Short enough for the suffixes that the templates and a StatefulSet add. */}}
{{- define "guildry.name" -}}
{{- $name := ternary .Release.Name (printf "%s-guildry" .Release.Name) (contains "guildry" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "guildry.selector" -}}
app.kubernetes.io/name: guildry
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "guildry.labels" -}}
{{ include "guildry.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "guildry.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* What the pods of both components share. Takes (list $ component). */}}
{{- define "guildry.pod" -}}
{{- $values := get (first .).Values (last .) -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "guildry.selector" . | nindent 8 }}
{{- end }}

{{- define "guildry.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "guildry.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "guildry.name" (first .) }}-{{ last . }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "guildry.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "guildry.selector" . | nindent 6 }}
{{- end }}

{{/* Takes a size such as 4Gi. */}}
{{- define "guildry.bytes" -}}
{{- $units := dict "Mi" (mul 1024 1024) "Gi" (mul 1024 1024 1024) "Ti" (mul 1024 1024 1024 1024) -}}
{{- mul (regexFind "[0-9]+" .) (get $units (trunc -2 .)) -}}
{{- end }}
