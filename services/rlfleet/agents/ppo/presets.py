"""PPO's presets. docs/ppo.md gives the reasons and the results."""

from rlfleet.agents.onpolicy.presets import COMMON
from rlfleet.agents.presets import extended

PRESETS = extended(
    COMMON,
    fast={"agent": {"clip": 0.2}},
    fast_atari={"agent": {"epochs": 3}},
    fast_vector={"agent": {"epochs": 8, "discount": 0.98, "entropy_weight": 0}},
    paper_vector={
        "agent": {
            "batch_size": 1,
            "segment_length": 2048,
            "minibatches": 32,
            "epochs": 10,
            "learning_rate": 3e-4,
            "clip": 0.2,
            "entropy_weight": 0,
        },
        "actor": {"envs": 1},
    },
)
