{{/*
The groups of pods, as a YAML list with the head first. Each has the pod keys of values.yaml, and:

  name, drainSeconds
  api      whether clients connect to its pods
  fewest   pods that serving needs at its quietest
  first    pods to begin with
  min, max the bounds for Ray's autoscaler

KubeRay ignores a change to `first`, `min` or `max` in a running service. So a GPU group's bounds are wide, and do not
follow from the model's replicas: Serve asks for the pods that it needs.
*/}}
{{- define "rayllm.groups" -}}
{{- $streams := include "rayllm.streamSeconds" . | int }}
{{- $frontends := int .Values.frontend.replicas }}
{{- /* The head never falls idle, so it always takes its whole drain time. Only streams are worth that. */}}
{{- $head := dict "name" "head" "api" (eq $frontends 0) "drainSeconds" (ternary $streams 30 (eq $frontends 0)) }}
{{- $groups := list (merge $head .Values.head) }}
{{- if $frontends }}
  {{- $frontend := dict "name" "frontend" "api" true "drainSeconds" (add 60 $streams) }}
  {{- $fixed := .Values.settings.num_ingress_replicas | default $frontends }}
  {{- $scaling := .Values.settings.ingress_autoscaling_config | default (dict "min_replicas" $fixed "max_replicas" $fixed) }}
  {{- $most := mul 2 $scaling.max_replicas | max $frontends }}
  {{- if gt $most (int .Values.frontend.maxPods) }}
    {{- fail (printf "The ingress needs up to %d pods during an update, but frontend.maxPods is %d. Raise it." $most (int .Values.frontend.maxPods)) }}
  {{- end }}
  {{- $counts := dict "fewest" (dig "min_replicas" 1 $scaling) "first" $frontends "min" $frontends "max" .Values.frontend.maxPods }}
  {{- $groups = append $groups (merge $frontend $counts .Values.frontend) }}
{{- end }}
{{- range .Values.models }}
  {{- $groups = append $groups (include "rayllm.modelGroup" (list $ . (include "rayllm.group" .)) | fromYaml) }}
  {{- if .prefill_config }}
    {{- $prefill := merge (pick .prefill_config "num_replicas" "autoscaling_config") (omit . "num_replicas" "autoscaling_config") }}
    {{- $groups = append $groups (include "rayllm.modelGroup" (list $ $prefill (include "rayllm.prefillGroup" .)) | fromYaml) }}
  {{- end }}
{{- end }}
{{- toYaml $groups }}
{{- end }}

{{/* How long a connection is kept for once it has been told to go: a little more than the ingress drains for. */}}
{{- define "rayllm.streamSeconds" -}}
{{ add (ceil .Values.settings.shutdown_timeout_s) 30 }}
{{- end }}

{{- define "rayllm.modelGroup" -}}
{{- $root := index . 0 }}
{{- $model := index . 1 }}
{{- $group := deepCopy $root.Values.workers }}
{{- range $key, $value := $model.workers }}
  {{- $_ := set $group $key $value }}
{{- end }}
{{- $_ := set $group "name" (index . 2) }}
{{- /* On SIGTERM, Serve starts a replacement, and only then drains the old replica. */}}
{{- $_ := set $group "drainSeconds" (add $group.loadSeconds (include "rayllm.streamSeconds" $root)) }}

{{- $nodes := $model.nnodes | default 1 | int }}
{{- $fixed := $model.num_replicas | default 1 }}
{{- $scaling := $model.autoscaling_config | default (dict "min_replicas" $fixed "max_replicas" $fixed) }}
{{- $fewest := dig "min_replicas" 1 $scaling }}
{{- $most := mul $scaling.max_replicas $nodes }}
{{- if gt $most (int $group.maxPods) }}
  {{- fail (printf "%s needs up to %d pods, but workers.maxPods is %d. Raise it." $model.model $most (int $group.maxPods)) }}
{{- end }}
{{- $_ := set $group "fewest" (mul $fewest $nodes) }}

{{- $ranks := div (mul ($model.tensor_parallel_size | default 1) ($model.pipeline_parallel_size | default 1)) $nodes }}
{{- $cpu := addf 1 (mulf $ranks $group.cpuPerRank) | ceil | int }}
{{- $gib := addf 3 (mulf $ranks (addf $group.memoryGiBPerRank ($model.swap_space | default 0))) | ceil | int }}
{{- $requests := dict "cpu" $cpu "memory" (printf "%dGi" $gib) }}
{{- $limits := deepCopy $requests }}
{{- if eq ($model.device | default "cuda") "cuda" }}
  {{- /* A CPU limit would throttle the threads that feed the GPUs. On a CPU, it tells rayllm how many to start. */}}
  {{- $_ := unset $limits "cpu" }}
  {{- $_ := set $limits $group.gpuResource $ranks }}
  {{- $taint := dict "key" $group.gpuResource "operator" "Exists" "effect" "NoSchedule" }}
  {{- $_ := set $group "tolerations" (prepend $group.tolerations $taint) }}
  {{- $_ := merge $group (dict "first" (mul (dig "initial_replicas" $fewest $scaling) $nodes) "min" 0 "max" $group.maxPods) }}
{{- else }}
  {{- /* A replica on a CPU reserves almost nothing, so Ray would never add a pod for it. */}}
  {{- $_ := merge $group (dict "first" $most "min" $most "max" $most) }}
{{- end }}
{{- $_ := set $group "resources" (mergeOverwrite (dict "requests" $requests "limits" $limits) $group.resources) }}
{{- toYaml $group }}
{{- end }}
