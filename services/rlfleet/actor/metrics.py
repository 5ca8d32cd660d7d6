"""The actor's Prometheus series."""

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
