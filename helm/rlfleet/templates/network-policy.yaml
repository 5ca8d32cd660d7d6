{{- /* Takes root, component, ingress (a map of port to peers), and optionally selector. */}}
{{- define "rlfleet.networkPolicy" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rlfleet.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- .selector | default (include "rlfleet.selectorLabels" .) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := .ingress }}
    - ports: [{port: {{ $port }}, protocol: TCP}]
      from:
        {{- toYaml $peers | nindent 8 }}
    {{- end }}
{{- end }}

{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $release := list (dict "podSelector" (dict "matchLabels" (include "rlfleet.releaseLabels" $ | fromYaml))) }}
{{- include "rlfleet.networkPolicy" (dict "root" $ "component" "services"
  "selector" (include "rlfleet.serviceLabels" $)
  "ingress" (dict "50051" $release "8080" (concat $release .metricsFrom))) }}
{{- if $.Values.redis.enabled }}
{{- $replay := include "rlfleet.selectorLabels" (dict "root" $ "component" "replay") | fromYaml }}
{{- include "rlfleet.networkPolicy" (dict "root" $ "component" "redis"
  "ingress" (dict "6379" (list (dict "podSelector" (dict "matchLabels" $replay))))) }}
{{- end }}
{{- if $.Values.prometheus.enabled }}
{{- include "rlfleet.networkPolicy" (dict "root" $ "component" "prometheus" "ingress" (dict "9090" $release)) }}
{{- end }}
{{- if $.Values.grafana.enabled }}
{{- include "rlfleet.networkPolicy" (dict "root" $ "component" "grafana"
  "ingress" (dict "3000" (concat $release .grafanaFrom))) }}
{{- end }}
{{- end }}
{{- end }}
