{{- if include "guildry.makesNatsCertificate" . }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ include "guildry.natsTlsSecret" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "guildry.labels" (list . "nats") | nindent 4 }}
data: {{ include "guildry.natsCertificate" . }}
{{- end }}
