apiVersion: v2
name: rlfleet
description: One distributed reinforcement-learning run, with its actors, replay and learner
type: application
version: 0.1.0
appVersion: "0.1.0"
# The learner's Job needs a pod failure policy and a pod replacement policy.
kubeVersion: ">=1.29.0-0"
keywords: [reinforcement-learning, pytorch]
