{{/* The Serve config: `models` and `settings`, with what ties them to the pods. */}}
{{- define "rayllm.serveConfig" -}}
{{- $models := list }}
{{- range .Values.models }}
  {{- $model := omit . "workers" }}
  {{- /* `auto` would mean cpu, because the head builds the application before any GPU pod has joined. */}}
  {{- $_ := set $model "device" (.device | default "cuda") }}
  {{- $_ := set $model "label_selector" (dict "rayllm/group" (include "rayllm.group" .)) }}
  {{- if .prefill_config }}
    {{- $selector := dict "label_selector" (dict "rayllm/group" (include "rayllm.prefillGroup" .)) }}
    {{- $_ := set $model "prefill_config" (merge $selector .prefill_config) }}
  {{- end }}
  {{- $models = append $models $model }}
{{- end }}
{{- $args := merge (dict "models" $models) .Values.settings }}
{{- $frontends := int .Values.frontend.replicas }}
{{- $_ := set $args "ingress_label_selector" (dict "rayllm/group" (ternary "frontend" "head" (gt $frontends 0))) }}
{{- if not (or $args.num_ingress_replicas $args.ingress_autoscaling_config) }}
  {{- $_ := set $args "num_ingress_replicas" (max $frontends 1) }}
{{- end }}
{{- if .Values.apiKeys.secret }}
  {{- $_ := set $args "api_keys_file" "/etc/rayllm/api-keys/keys" }}
{{- end -}}
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: rayllm
    import_path: rayllm.serve:build_app
    args: {{- toYaml $args | nindent 6 }}
    {{- if $frontends }}
    {{- /* Serve would otherwise move a lost pod's ingress beside another, and leave the new pod without a proxy. */}}
    deployments:
      - {name: ingress, max_replicas_per_node: 1}
    {{- end }}
{{- end }}
