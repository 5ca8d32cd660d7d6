{{- if not .Values.auth.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "rlfleet.authSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rlfleet.metadata" (dict "root" . "component" "auth") | nindent 2 }}
data:
  {{- range list "token" "redis-password" "grafana-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}

{{- if and .Values.tls.enabled (not .Values.tls.existingSecret) }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "rlfleet.tlsSecret" .)).data }}
{{- if not $data }}
  {{- $authority := genCA "rlfleet-ca" 3650 }}
  {{- $certificate := genSignedCert "rlfleet" nil (list "rlfleet") 3650 $authority }}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "rlfleet.metadata" (dict "root" . "component" "tls") | nindent 2 }}
type: kubernetes.io/tls
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
