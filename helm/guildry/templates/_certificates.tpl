{{/*
A TLS Secret's data, as JSON: the one in the cluster, or else a new one. Takes (list $ secret hosts).
It is remembered in the root context, so that every template of one run sees the same.
*/}}
{{- define "guildry.certificate" -}}
{{- $root := index . 0 -}}
{{- $secret := index . 1 -}}
{{- $hosts := index . 2 -}}
{{- if not (hasKey $root $secret) -}}
  {{- $data := (lookup "v1" "Secret" $root.Release.Namespace $secret).data -}}
  {{- if not $data -}}
    {{- $ca := genCA (printf "%s-ca" $secret) 3650 -}}
    {{- $leaf := genSignedCert $secret (list "127.0.0.1") $hosts 3650 $ca -}}
    {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) -}}
  {{- end -}}
  {{- $_ := set $root $secret $data -}}
{{- end -}}
{{- get $root $secret | toJson -}}
{{- end }}

{{- define "guildry.metricsCertificate" -}}
{{- $name := printf "%s-metrics" (include "guildry.name" .) -}}
{{- include "guildry.certificate" (list . (printf "%s-tls" $name) (list (printf "%s.%s.svc" $name .Release.Namespace))) -}}
{{- end }}

{{/* The name of NATS's TLS Secret; empty without TLS. */}}
{{- define "guildry.natsTlsSecret" -}}
{{- if and .Values.nats.tls.enabled (not .Values.nats.url) -}}
{{- .Values.nats.tls.secretName | default (printf "%s-nats-tls" (include "guildry.name" .)) -}}
{{- else if and .Values.nats.tls.secretName (not .Values.nats.url) -}}
{{- fail "nats.tls.secretName is set, but nats.tls.enabled is false: enable TLS, or leave the name empty" -}}
{{- end -}}
{{- end }}

{{- define "guildry.makesNatsCertificate" -}}
{{- if and (include "guildry.natsTlsSecret" .) (not .Values.nats.tls.secretName) }}true{{ end -}}
{{- end }}

{{- define "guildry.natsCertificate" -}}
{{- $name := printf "%s-nats" (include "guildry.name" .) -}}
{{- $hosts := list (printf "%s.%s.svc" $name .Release.Namespace) (printf "*.%s-peers.%s.svc" $name .Release.Namespace) "localhost" -}}
{{- include "guildry.certificate" (list . (include "guildry.natsTlsSecret" .) $hosts) -}}
{{- end }}

{{/* Changes when a certificate that the chart made for the operator to use or trust does. */}}
{{- define "guildry.authorities" -}}
{{- if eq .Values.autoscaling "backlog" }}{{ include "guildry.metricsCertificate" . | fromJson | dig "ca.crt" "" }}{{ end -}}
{{- if include "guildry.makesNatsCertificate" . }}{{ include "guildry.natsCertificate" . | fromJson | dig "ca.crt" "" }}{{ end -}}
{{- end }}
