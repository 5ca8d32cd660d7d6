{{- define "rlfleet.grafana.files" -}}
{{ (.Files.Glob "files/grafana/*").AsConfig }}
{{ (.Files.Glob "files/dashboards/*").AsConfig }}
{{- end }}

{{- define "rlfleet.grafana.pod" -}}
{{- $name := include "rlfleet.fullname" . -}}
annotations:
  checksum/config: {{ include "rlfleet.grafana.files" . | sha256sum | quote }}
container:
  image: {{ .Values.grafana.image | quote }}
  env:
    - {name: PROMETHEUS_URL, value: "http://{{ $name }}-prometheus:9090"}
    - {name: GF_SECURITY_ADMIN_PASSWORD__FILE, value: /secrets/grafana/password}
    - {name: GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH, value: /etc/rlfleet/dashboards/training.json}
    - {name: GF_ANALYTICS_REPORTING_ENABLED, value: "false"}
    - {name: GF_PLUGINS_PREINSTALL_DISABLED, value: "true"}
  ports:
    - {name: http, containerPort: 3000}
  {{- include "rlfleet.httpProbes" (dict "live" "/api/health" "ready" "/api/health") | nindent 2 }}
  volumeMounts:
    - {name: config, mountPath: /etc/grafana/provisioning/datasources/rlfleet.yaml, subPath: datasource.yaml}
    - {name: config, mountPath: /etc/grafana/provisioning/dashboards/rlfleet.yaml, subPath: provider.yaml}
    {{- range $path, $_ := .Files.Glob "files/dashboards/*" }}
    - {name: config, mountPath: /etc/rlfleet/dashboards/{{ base $path }}, subPath: {{ base $path }}}
    {{- end }}
    - {name: data, mountPath: /var/lib/grafana}
    - {name: password, mountPath: /secrets/grafana, readOnly: true}
spec:
  volumes:
    - {name: config, configMap: {name: {{ $name }}-grafana}}
    - {name: data, emptyDir: {}}
    - name: password
      secret:
        secretName: {{ include "rlfleet.authSecret" . }}
        items: [{key: grafana-password, path: password}]
{{- end }}

{{- if .Values.grafana.enabled }}
{{- if not .Values.prometheus.enabled }}
  {{- fail "grafana.enabled needs prometheus.enabled. For a Grafana of your own, set dashboards.enabled." }}
{{- end }}
{{- $grafana := dict "root" . "component" "grafana" "values" .Values.grafana }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rlfleet.metadata" $grafana | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "rlfleet.selectorLabels" $grafana | nindent 6 }}
  template:
    {{- include "rlfleet.pod" (set $grafana "pod" (include "rlfleet.grafana.pod" .)) | nindent 4 }}
---
{{ include "rlfleet.service" (set $grafana "ports" (dict "http" 3000)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rlfleet.metadata" $grafana | nindent 2 }}
data:
  {{- include "rlfleet.grafana.files" . | nindent 2 }}
{{- end }}
