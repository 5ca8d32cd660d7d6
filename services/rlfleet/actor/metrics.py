"""The actor's Prometheus series."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge


class ActorMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.steps = Counter("rlfleet_env_steps", "Steps that replay took in.", registry=registry)
        self.episodes = Counter("rlfleet_episodes", "Episodes ended.", registry=registry)
        self.faults = Counter(
            "rlfleet_env_faults",
            "Environments replaced for an exception, a bad value or a leak.",
            registry=registry,
        )
        self.weights_lag = Gauge(
            "rlfleet_weights_lag_updates",
            "Updates by which the weights in use trail the newest published.",
            registry=registry,
        )
        self.weights_age = Gauge(
            "rlfleet_weights_age_seconds", "Time since weights were loaded.", registry=registry
        )
        self._policy = Gauge(
            "rlfleet_policy_statistic",
            "What the agent's policy reports about its exploration.",
            ["name", "index"],
            registry=registry,
        )

    def show_policy(self, figures: Mapping[str, float]) -> None:
        for key, value in figures.items():
            name, _, index = key.partition("/")
            self._policy.labels(name, index).set(value)
