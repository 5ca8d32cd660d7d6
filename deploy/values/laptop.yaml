# A local cluster with 4 cores and 8 GB, such as the one from `make kind`.
actor:
  replicas: 2
  resources:
    limits: {memory: 1Gi}
learner:
  resources:
    limits: {memory: 2Gi}
replay:
  resources:
    limits: {memory: 512Mi}
parameterServer:
  resources:
    limits: {memory: 256Mi}
redis:
  resources:
    limits: {memory: 1Gi}
prometheus:
  enabled: true
  resources:
    limits: {memory: 384Mi}
grafana:
  enabled: true
