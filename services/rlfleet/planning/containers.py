"""The plan of services that each have a limit of their own, as in Compose and Kubernetes."""

from rlfleet.core.errors import Refusal
from rlfleet.core.manifest import Budgets
from rlfleet.core.units import format_size
from rlfleet.planning.costs import Costs, total
from rlfleet.planning.sharing import USABLE_SHARE, largest
from rlfleet.runtime.needs import own_memory_limit, require_memory


def plan_from_learner(costs: Costs) -> Budgets:
    """Fits the learner to its own limit, and states what each other role must check for itself."""
    learner = costs.measured.learner
    if learner.device_refusal:
        raise Refusal(learner.device_refusal)
    limit = own_memory_limit()
    require_memory(
        "learner", total(costs.learner(1)), "Or lower agent.batch_size, or shorten the sequences."
    )

    def fits(rows: int) -> bool:
        fits_gpu = total(costs.gpu(rows)) <= (learner.gpu_free or 0) * USABLE_SHARE
        return fits_gpu and total(costs.learner(rows)) <= limit * USABLE_SHARE

    if costs.on_gpu and total(costs.gpu(1)) > (learner.gpu_free or 0):
        raise Refusal(
            f"Even one item at a time needs {format_size(total(costs.gpu(1)))} on the GPU. "
            f"{learner.gpu_holders} Free it, or set learner.device to cpu."
        )
    actor = costs.manifest.settings.actor
    return Budgets(
        micro_batch_rows=max(1, largest(costs.max_rows, fits)),
        needs={
            "parameter-server": total(costs.parameter_server()),
            "replay": total(costs.replay(costs.fewest_steps)),
            "actor": total(costs.actor()),
            "evaluator": total(costs.actor(actor.evaluation_episodes)),
        },
    )
