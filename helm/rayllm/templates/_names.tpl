{{- define "rayllm.service" -}}
{{ .Release.Name }}-serve-svc
{{- end }}

{{/* Prometheus's job label. The Grafana dashboard and the alert rules tell releases apart by it. */}}
{{- define "rayllm.job" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}

{{/* Pods get only these. Any change to a pod builds a new Ray cluster, so the chart's version is not among them. */}}
{{- define "rayllm.selector" -}}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/part-of: rayllm
{{- end }}

{{- define "rayllm.labels" -}}
{{ include "rayllm.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The name of a model's group. It takes an entry of `models`. */}}
{{- define "rayllm.group" -}}
{{- $name := .served_model_name | default .model | base | lower -}}
{{ printf "model-%s" (regexReplaceAll "[^a-z0-9]+" $name "-") | trunc 50 | trimAll "-" }}
{{- end }}

{{/* Likewise, of its prefill replicas' group. */}}
{{- define "rayllm.prefillGroup" -}}
prefill-{{ include "rayllm.group" . | trimPrefix "model-" }}
{{- end }}
