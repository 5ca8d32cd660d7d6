"""DQN's presets. docs/dqn.md gives the reasons and the results."""

from rlfleet.agents.presets import extended
from rlfleet.agents.qlearning.presets import COMMON

PRESETS = extended(
    COMMON,
    fast={
        "agent": {
            "network": {"dense_encoder": True, "rescale_values": True},
            "n_step": 5,
            "batch_size": 128,
            "priority_exponent": 0.6,
        }
    },
    fast_vector={"agent": {"batch_size": 256}},
    paper={
        "agent": {
            "batch_size": 512,
            "replay_ratio": 1.3,
            "discount": 0.99,
            "learning_rate": 6.25e-5,
            "adam_epsilon": 1.5e-4,
            "priority_exponent": 0.6,
            "importance_exponent": 0.4,
        },
        "run": {"steps": 5_700_000_000},
        "actor": {"weights_period": 100},
        "replay": {"min_steps": 50_000, "max_steps": 2_000_000},
    },
    paper_atari={
        "agent": {"clip_rewards": True},
        "env": {"kwargs": {"terminal_on_life_loss": True}},
    },
)
