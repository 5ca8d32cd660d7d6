"""Building the environments that the settings name."""

import copy
from collections.abc import Callable
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np

from rlfleet.core.errors import Refusal
from rlfleet.core.importing import import_user_module, load_attribute
from rlfleet.core.settings import EnvSettings
from rlfleet.core.spaces import EnvSpec
from rlfleet.envs.atari import AtariEnvs
from rlfleet.envs.atari_protocol import AtariProtocol
from rlfleet.envs.base import VectorEnv
from rlfleet.envs.first_steps import minding_first_steps
from rlfleet.envs.gym import GymEnv, GymEnvs
from rlfleet.envs.names import is_atari
from rlfleet.envs.observations import BadValue


def make_envs(
    settings: EnvSettings,
    *,
    count: int,
    seed: int,
    threads: int = 1,
    strict: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> VectorEnv:
    """`on_progress` is called between slow environments, so only a true hang looks like one."""
    if is_atari(settings.name):
        protocol = AtariProtocol.model_validate(settings.kwargs)
        return AtariEnvs(settings.name, protocol, count=count, seed=seed, threads=threads)
    build = partial(_build_gym_env, settings)
    return GymEnvs(
        settings.name, build, count=count, seed=seed, strict=strict, on_progress=on_progress
    )


def probe(settings: EnvSettings) -> EnvSpec:
    """Builds one environment and steps it once, so that a broken one is refused before the run."""
    try:
        with (
            minding_first_steps(settings),
            closing(make_envs(settings, count=1, seed=0, strict=True)) as envs,
        ):
            envs.reset()
            if envs.spec.action.kind == "discrete":
                envs.step(np.zeros(1, np.int64))
            return envs.spec
    except Refusal:
        raise
    except Exception as error:
        cause = error if isinstance(error, BadValue) else f"{type(error).__name__}: {error}"
        raise Refusal(
            f"The environment {settings.name} does not work: {cause}\n"
            "Check the environment, and env.kwargs."
        ) from None


def _build_gym_env(settings: EnvSettings) -> GymEnv:
    kwargs = copy.deepcopy(settings.kwargs)
    module, colon, target = settings.name.rpartition(":")
    if colon and all(part.isidentifier() for part in target.split(".")):
        env = load_attribute(settings.name)(**kwargs)
        if not isinstance(env, gymnasium.Env):
            raise Refusal(
                f"{settings.name} returned a {type(env).__name__}. It must return a gymnasium.Env."
            )
        return env
    if colon:
        # Gymnasium's own form, module:Id-v0, where importing the module registers the id.
        import_user_module(module)
    return gymnasium.make(target, disable_env_checker=True, **kwargs)  # type: ignore[arg-type]
