# One machine with 128 GB, 32 or more cores and four GPUs. A learner uses one GPU, so this takes a
# quarter of the machine (28 GiB, 7.5 cores). Install it four times, for four games or seeds:
#   helm install breakout helm/rlfleet -f deploy/values/workstation.yaml --set config.env.name=breakout
config:
  run: {preset: paper, steps: 200M}
actor:
  replicas: 6
  resources:
    requests: {cpu: 900m}
    limits: {memory: 1Gi}
evaluator:
  enabled: true
  resources:
    limits: {memory: 1Gi}
learner:
  gpus: 1
  resources:
    requests: {cpu: 1500m}
    limits: {cpu: 4, memory: 8Gi}
  storage: {size: 20Gi}
replay:
  resources:
    requests: {cpu: 250m}
    limits: {memory: 2Gi}
redis:
  resources:
    limits: {memory: 8Gi}
  storage: {size: 32Gi}
prometheus:
  enabled: true
grafana:
  enabled: true
