"""What the presets of the on-policy agents have in common. docs/ppo.md gives the reasons."""

from rlfleet.agents.presets import EMPTY, SMALL_ENCODER, extended
from rlfleet.core.trees import Tree

_VECTOR_NETWORK: Tree = {
    "vector_size": 64,
    "features": 64,
    "layer_norm": False,
    "activation": "tanh",
    "shared": False,
    "standardise_vectors": True,
}
_ATARI: Tree = {
    "agent": {"clip_rewards": True, "scale_rewards": False, "evaluation_epsilon": 0.001},
    "env": {"kwargs": {"terminal_on_life_loss": True}},
}

_PLAIN = extended(
    EMPTY,
    fast_atari=_ATARI,
    paper_atari=_ATARI,
    fast_image={"agent": {"scale_rewards": True}},
    fast_vector={"agent": {"scale_rewards": True}},
    paper_vector={"agent": {"scale_rewards": True}},
)

COMMON = extended(
    _PLAIN,
    fast={
        "agent": {
            "network": SMALL_ENCODER,
            "batch_size": 32,
            "segment_length": 32,
            "max_lag": 1,
            "learning_rate": 1e-3,
        },
        "actor": {"envs": 32},
        "run": {"steps": 1_000_000},
    },
    fast_atari={"env": {"kwargs": {"frame_size": 42}}, "run": {"steps": 10_000_000}},
    fast_vector={"agent": {"network": _VECTOR_NETWORK}, "run": {"steps": 500_000}},
    paper={"actor": {"envs": 8}, "learner": {"checkpoint_seconds": 300}},
    paper_vector={"agent": {"network": _VECTOR_NETWORK}, "run": {"steps": 1_000_000}},
)
