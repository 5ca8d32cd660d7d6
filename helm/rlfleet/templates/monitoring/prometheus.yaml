{{- define "rlfleet.prometheus.files" -}}
prometheus.yaml: |
  global:
    scrape_interval: {{ .Values.prometheus.scrapeInterval }}
    evaluation_interval: {{ .Values.prometheus.scrapeInterval }}
  rule_files: [alerts.yaml]
  scrape_configs:
    - job_name: rlfleet
      kubernetes_sd_configs:
        - role: pod
          namespaces: {own_namespace: true}
          selectors:
            - role: pod
              label: app.kubernetes.io/instance={{ .Release.Name }},app.kubernetes.io/name=rlfleet
              field: status.phase=Running
      relabel_configs:
        - {source_labels: [__meta_kubernetes_pod_container_port_number], regex: "8080", action: keep}
        - {source_labels: [__meta_kubernetes_pod_name], target_label: instance}
alerts.yaml: |
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- define "rlfleet.prometheus.pod" -}}
{{- $name := printf "%s-prometheus" (include "rlfleet.fullname" .) -}}
annotations:
  checksum/config: {{ include "rlfleet.prometheus.files" . | sha256sum | quote }}
callsKubernetes: true
container:
  image: {{ .Values.prometheus.image | quote }}
  args:
    - --config.file=/etc/prometheus/prometheus.yaml
    - --storage.tsdb.path=/data
    - --storage.tsdb.retention.size={{ .Values.prometheus.retentionSize }}
  ports:
    - {name: http, containerPort: 9090}
  {{- include "rlfleet.httpProbes" (dict "live" "/-/healthy" "ready" "/-/ready") | nindent 2 }}
  volumeMounts:
    - {name: config, mountPath: /etc/prometheus, readOnly: true}
    - {name: data, mountPath: /data}
spec:
  serviceAccountName: {{ $name }}
  volumes:
    - {name: config, configMap: {name: {{ $name }}}}
    - {name: data, emptyDir: {}}
{{- end }}

{{- if .Values.prometheus.enabled }}
{{- $name := printf "%s-prometheus" (include "rlfleet.fullname" .) }}
{{- $prometheus := dict "root" . "component" "prometheus" "values" .Values.prometheus }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rlfleet.metadata" $prometheus | nindent 2 }}
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "rlfleet.selectorLabels" $prometheus | nindent 6 }}
  template:
    {{- include "rlfleet.pod" (set $prometheus "pod" (include "rlfleet.prometheus.pod" .)) | nindent 4 }}
---
{{ include "rlfleet.service" (set $prometheus "ports" (dict "http" 9090)) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rlfleet.metadata" $prometheus | nindent 2 }}
data:
  {{- include "rlfleet.prometheus.files" . | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rlfleet.metadata" $prometheus | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rlfleet.metadata" $prometheus | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rlfleet.metadata" $prometheus | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
