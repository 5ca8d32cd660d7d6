"""The evaluator's loop for one run: score the newest weights, and offer the best back."""

import logging
import time
from contextlib import closing, suppress
from statistics import fmean

from prometheus_client import Gauge

from rlfleet.actor.acting import open_envs, seeded_rng, use_threads
from rlfleet.actor.evaluation import play_episodes
from rlfleet.actor.weights import WeightFollower
from rlfleet.agents.registry import agent_of
from rlfleet.core.manifest import Manifest
from rlfleet.nets import weights as codec
from rlfleet.runtime.member import Member
from rlfleet.wire.calls import Unreachable
from rlfleet.wire.messages import Weights

log = logging.getLogger(__name__)


def evaluate_forever(member: Member, manifest: Manifest, score_gauge: Gauge) -> None:
    service, settings = member.service, manifest.settings
    use_threads(service.options.threads)
    agent = agent_of(manifest)
    network = agent.network().eval().requires_grad_(False)
    with closing(WeightFollower(member, manifest.run_id, network)) as weights:
        while True:
            weights.wait_for_newer()
            version = weights.version
            if not version.update:
                continue
            rng = seeded_rng(member, manifest, version)
            count, seed = settings.actor.evaluation_episodes, int(rng.integers(2**31))
            with closing(open_envs(member, manifest, count, seed)) as envs:
                policy = agent.policy(network, rng)
                scores = play_episodes(policy, envs, updates=version.update, on_step=member.tick)
            score = fmean(scores.returns)
            log.info("Update %d scores %.2f over %d episodes.", version.update, score, count)
            score_gauge.set(score)
            service.figures.update(evaluation_return=score, weights_update=version.update)

            best = member.view.best_score
            if best is None or score > best:
                data = codec.encode(codec.snapshot(network.state_dict()))
                with suppress(Unreachable):
                    member.client.publish(Weights(manifest.run_id, version, data, score))
            _rest(member, settings.actor.evaluation_seconds)


def _rest(member: Member, seconds: float) -> None:
    until = time.monotonic() + seconds
    member.service.wait_until(lambda: time.monotonic() >= until, lambda: None, member.tick)
