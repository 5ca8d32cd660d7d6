"""R2D2's presets. docs/r2d2.md gives the reasons and the results."""

from typing import Any

from rlfleet.core.settings import Preset
from rlfleet.core.spaces import EnvKind

_PAPER: dict[str, Any] = {
    "run": {"steps": 2_500_000_000},
    "actor": {"envs": 16, "weights_period": 400},
    "replay": {"min_steps": 200_000, "max_steps": 4_000_000},
    "learner": {"checkpoint_seconds": 300},
}

_FAST_AGENT: dict[str, Any] = {
    "network": {
        "frame_stack": 2,
        "centre_images": True,
        "max_image_size": 64,
        "convolutions": [[16, 6, 3], [32, 3, 2]],
        "vector_size": 128,
        "features": 128,
        "layer_norm": True,
        "lstm_size": 128,
        "head_size": 128,
        "skip_connection": True,
    },
    "burn_in": 1,
    "sequence_length": 8,
    "sequence_stride": 4,
    "batch_size": 16,
    "replay_ratio": 4,
    "discount": 0.99,
    "target_period": 50,
    "mean_over_time": True,
    "learning_rate": 5e-4,
    "adam_epsilon": 1e-6,
    "importance_exponent": 0.3,
    "evaluation_epsilon": 0.0,
    "publish_period": 32,
}

_FAST_ATARI: dict[str, Any] = {
    "agent": _FAST_AGENT | {"discount": 0.98, "clip_rewards": True, "evaluation_epsilon": 0.001},
    "env": {"kwargs": {"frame_size": 42, "terminal_on_life_loss": True}},
    "run": {"steps": 10_000_000},
    "actor": {"envs": 32},
    "replay": {"min_steps": 5_000, "max_steps": 100_000},
    "learner": {"precision": "auto"},
}

_FAST_IMAGE: dict[str, Any] = {
    "agent": _FAST_AGENT,
    "run": {"steps": 1_000_000},
    "replay": {"min_steps": 5_000, "max_steps": 100_000},
}

_FAST_VECTOR: dict[str, Any] = {
    "agent": _FAST_AGENT
    | {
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

PRESETS: dict[Preset, dict[EnvKind, dict[str, Any]]] = {
    "fast": {"atari": _FAST_ATARI, "image": _FAST_IMAGE, "vector": _FAST_VECTOR},
    "paper": {
        "atari": _PAPER | {"env": {"kwargs": {"full_action_space": True}}},
        "image": _PAPER,
        "vector": _PAPER,
    },
}
