{{/* Not empty if the API asks for a key. */}}
{{- define "rayllm.keyed" -}}
{{ if or .Values.apiKeys.secret .Values.settings.api_keys_file .Values.env.RAYLLM_API_KEYS }}true{{ end }}
{{- end }}

{{/* Mistakes that values.schema.json cannot see, or could not explain. They would otherwise show only in the cluster. */}}
{{- define "rayllm.check" -}}
{{- $values := .Values }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,46}$" .Release.Name) }}
  {{- fail (printf "KubeRay needs a name of at most 47 letters, digits and dashes, with a letter first, but the release is %q." .Release.Name) }}
{{- end }}

{{- $groups := dict }}
{{- range $values.models }}
  {{- $group := include "rayllm.group" . }}
  {{- if hasKey $groups $group }}
    {{- fail (printf "%s and %s would share the group %s. Give one another `served_model_name`." (get $groups $group) .model $group) }}
  {{- end }}
  {{- $_ := set $groups $group .model }}
  {{- if .label_selector }}
    {{- fail (printf "The chart sets `label_selector` for %s. Choose its nodes with `workers.nodeSelector`." .model) }}
  {{- end }}
  {{- if gt (int .pipeline_parallel_size) 1 }}
    {{- if mod .pipeline_parallel_size (.nnodes | default 1) }}
      {{- fail (printf "`nnodes` must divide `pipeline_parallel_size`, and for %s it does not." .model) }}
    {{- end }}
  {{- else if mod (.tensor_parallel_size | default 1) (.nnodes | default 1) }}
    {{- fail (printf "`nnodes` must divide `tensor_parallel_size`, and for %s it does not." .model) }}
  {{- end }}
  {{- if and .num_replicas .autoscaling_config }}
    {{- fail (printf "%s has both `num_replicas` and `autoscaling_config`. Remove one." .model) }}
  {{- end }}
  {{- $name := .model }}
  {{- with .autoscaling_config }}
    {{- if gt (max (.min_replicas | default 0) (.initial_replicas | default 0)) (int64 .max_replicas) }}
      {{- fail (printf "%s would start with more than `max_replicas`. Lower `min_replicas` or `initial_replicas`." $name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- if $values.settings.ingress_label_selector }}
  {{- fail "The chart sets `ingress_label_selector`. Choose its nodes with `frontend.nodeSelector`." }}
{{- end }}
{{- if and $values.apiKeys.secret $values.settings.api_keys_file }}
  {{- fail "`apiKeys.secret` and `settings.api_keys_file` both name the API keys. Remove one." }}
{{- end }}
{{- if and $values.cache.claim.size $values.cache.volume }}
  {{- fail "`cache.claim.size` and `cache.volume` both name the cache. To use the volume, set the size to \"\"." }}
{{- end }}
{{- if and $values.head.faultTolerance.redisAddress (not $values.frontend.replicas) }}
  {{- fail "`head.faultTolerance` is of no use while clients connect to the head. Set `frontend.replicas` to 2." }}
{{- end }}

{{- $keyed := include "rayllm.keyed" . }}
{{- if and (or $values.ingress.enabled (ne $values.service.type "ClusterIP")) (not $keyed) (not $values.apiKeys.allowNone) }}
  {{- fail "The API would be reachable from outside the cluster with no key. Set `apiKeys.secret`, or `apiKeys.allowNone`." }}
{{- end }}
{{- with $values.monitoring }}
  {{- if and .enabled $keyed (not .apiKey.secret) (not $values.settings.public_metrics) }}
    {{- fail "Prometheus needs a key for /metrics. Set `monitoring.apiKey.secret`, or `settings.public_metrics`." }}
  {{- end }}
  {{- if and .alerts (not .enabled) }}
    {{- fail "`monitoring.alerts` would have no metrics to read. Set `monitoring.enabled` too." }}
  {{- end }}
{{- end }}
{{- end }}
