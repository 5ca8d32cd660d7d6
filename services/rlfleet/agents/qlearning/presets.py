"""What the presets of the Q-learning agents have in common. docs/r2d2.md gives the reasons."""

from rlfleet.agents.presets import SMALL_ENCODER, extended
from rlfleet.core.trees import Tree

_PAPER: Tree = {
    "run": {"steps": 2_500_000_000},
    "actor": {"envs": 16, "weights_period": 400},
    "replay": {"min_steps": 200_000, "max_steps": 4_000_000},
    "learner": {"checkpoint_seconds": 300},
}

_FAST: Tree = {
    "agent": {
        "network": SMALL_ENCODER | {"head_size": 128},
        "batch_size": 16,
        "replay_ratio": 4,
        "discount": 0.99,
        "target_period": 50,
        "learning_rate": 5e-4,
        "adam_epsilon": 1e-6,
        "importance_exponent": 0.3,
        "evaluation_epsilon": 0.0,
        "publish_period": 32,
    },
    "run": {"steps": 1_000_000},
    "replay": {"min_steps": 5_000, "max_steps": 100_000},
}

_FAST_ATARI: Tree = {
    "agent": {"discount": 0.98, "clip_rewards": True, "evaluation_epsilon": 0.001},
    "env": {"kwargs": {"frame_size": 42, "terminal_on_life_loss": True}},
    "run": {"steps": 10_000_000},
    "actor": {"envs": 32},
    "learner": {"precision": "auto"},
}

_FAST_VECTOR: Tree = {
    "agent": {
        "batch_size": 32,
        "replay_ratio": 8,
        "discount": 0.997,
        "learning_rate": 2.5e-4,
        "importance_exponent": 0.6,
        "epsilon_spread": 3,
    },
    "run": {"steps": 200_000},
    "replay": {"min_steps": 1_000, "max_steps": 200_000},
}


COMMON = extended(
    {
        "fast": {"atari": _FAST, "image": _FAST, "vector": _FAST},
        "paper": {"atari": _PAPER, "image": _PAPER, "vector": _PAPER},
    },
    fast_atari=_FAST_ATARI,
    fast_vector=_FAST_VECTOR,
    paper_atari={"env": {"kwargs": {"full_action_space": True}}},
)

RECURRENT = extended(
    COMMON,
    fast={
        "agent": {
            "network": {"lstm_size": 128, "skip_connection": True},
            "burn_in": 1,
            "sequence_length": 8,
            "sequence_stride": 4,
            "mean_over_time": True,
        }
    },
)
