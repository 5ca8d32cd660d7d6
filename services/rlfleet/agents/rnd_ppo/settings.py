"""RND-PPO's hyperparameters and presets."""

from typing import Self

from pydantic import model_validator

from rlfleet.agents.on_policy.settings import ActorCriticSettings
from rlfleet.agents.ppo import settings as ppo
from rlfleet.agents.ppo.settings import PPOSettings
from rlfleet.agents.presets import extend_presets
from rlfleet.core.settings import NonNegativeNumber, PositiveCount, Share
from rlfleet.core.spaces import EnvSpec
from rlfleet.core.table import Column, DataSpec

FIRST_VISIT = "first_visit"


class RNDNetworkSettings(ActorCriticSettings):
    """The shape of the actor-critic and of RND's networks."""

    novelty_size: PositiveCount = 512
    """RND's output and its predictor's layers have this many units."""


class RNDPPOSettings(PPOSettings):
    """RND-PPO's hyperparameters."""

    network: RNDNetworkSettings = RNDNetworkSettings()

    intrinsic_discount: Share = 0.99
    """The intrinsic reward is discounted by this (`int_gamma`), and its return runs on through the
    ends of episodes."""
    extrinsic_weight: NonNegativeNumber = 2
    """The extrinsic advantage is multiplied by this (`ext_coef`)."""
    intrinsic_weight: NonNegativeNumber = 1
    """The intrinsic advantage is multiplied by this (`int_coef`)."""
    bonus_memory: PositiveCount | None = None
    """Until the first extrinsic reward, the intrinsic reward is normalized over about this many
    steps, so that it does not fade while there is nothing else to follow. If unset, it is
    normalized over the whole run."""
    first_visits_only: bool = False
    """The intrinsic reward is paid only for an episode's first visit to an observation, as in
    NovelD. Staring at one novel view then earns nothing. It has no effect with a `segment_length`
    of 1."""
    predictor_segments: PositiveCount = 32
    """The RND predictor trains on as many of a batch's steps as this many rollout segments hold
    (`update_proportion` times `batch_size`), so that a larger batch does not make novelty fade
    sooner."""

    @model_validator(mode="after")
    def _has_no_self_play(self) -> Self:
        if self.self_play.enabled is True:
            raise ValueError("rnd-ppo has no self-play. Use ppo or poca")
        return self

    def data_spec(self, env: EnvSpec) -> DataSpec:
        spec = super().data_spec(env)
        if not self.first_visits_only:
            return spec
        return spec.model_copy(update={"extras": spec.extras | {FIRST_VISIT: Column(dtype="bool")}})


PRESETS = extend_presets(
    ppo.PRESETS,
    fast={"agent": {"network": {"novelty_size": 64}, "entropy_weight": 0.001}},
    fast_atari={"agent": {"discount": 0.999}, "env": {"kwargs": {"terminal_on_life_loss": False}}},
    fast_image={"agent": {"first_visits_only": True, "entropy_weight": 0.01}},
    fast_vector={
        "agent": {"intrinsic_discount": 0.98, "intrinsic_weight": 0.1, "bonus_memory": 4096}
    },
    paper={
        "agent": {
            "batch_size": 128,
            "segment_length": 128,
            "minibatches": 4,
            "epochs": 4,
            "learning_rate": 1e-4,
            "anneal_learning_rate": False,
            "discount": 0.999,
            "entropy_weight": 0.001,
        },
        "actor": {"envs": 32},
        "run": {"steps": 500_000_000},
    },
    paper_atari={
        "env": {
            "kwargs": {
                "terminal_on_life_loss": False,
                "repeat_action_probability": 0.25,
                "max_num_frames_per_episode": 18_000,
            }
        }
    },
)
