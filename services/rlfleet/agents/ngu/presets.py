"""NGU's presets. docs/agent57.md gives the reasons and the results."""

from rlfleet.agents.presets import extended
from rlfleet.agents.qlearning.presets import RECURRENT

PRESETS = extended(
    RECURRENT,
    fast={
        "agent": {
            "network": {"arms": 8},
            "curiosity": {"memory_size": 2_000, "statistics_window": 20_000, "trained_steps": 1},
            "beta": 0.003,
            "last_discount": 0.95,
            "relabel_period": 3,
        }
    },
    fast_vector={
        "agent": {
            "network": {"features": 64, "lstm_size": 64, "head_size": 64, "novelty_size": 64},
            "curiosity": {"trained_steps": 8},
            "target_period": 20,
            "last_discount": 0.99,
        },
        "actor": {"envs": 32},
    },
    paper={
        "agent": {
            "network": {"frame_stack": 1},
            "adam_epsilon": 1e-4,
            "target_period": 1500,
            "evaluation_epsilon": 0.01,
        },
        "run": {"steps": 8_750_000_000},
        "actor": {"weights_period": 100},
        "replay": {"min_steps": 250_000, "max_steps": 5_000_000},
    },
)
