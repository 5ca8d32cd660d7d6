"""A captured step gives a plain one's updates, or says why it is not used."""

import pytest
import torch

from rlfleet.agents import Loss
from rlfleet.agents.on_policy import networks as on_policy_network
from rlfleet.agents.registry import BUILT_IN
from rlfleet.checkpoints.state import persistent_tensors
from rlfleet.learner import graphs, micro_batching
from rlfleet.learner.building import build_updater
from rlfleet.learner.graphs import CannotCapture, capture
from rlfleet.learner.optimizers import OptimizerStepper
from rlfleet.nets import dense, indexing
from tests.released.seeded_losses import CASES, manifest_of
from tests.support.manifests import small_manifest
from tests.support.pipeline import some_batch

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)]
UPDATES = 6


@pytest.fixture(autouse=True)
def plain_dense_layers(monkeypatch):
    """On some CPUs, large ones use oneDNN's own tensors, which a graph cannot hold."""
    monkeypatch.setattr(dense, "_is_mkl_slow", lambda: False)


def without_graphs(manifest):
    learner = manifest.settings.learner.model_copy(update={"graph_capture": False})
    settings = manifest.settings.model_copy(update={"learner": learner})
    return manifest.model_copy(update={"settings": settings})


def batches_of(manifest, items=4):
    whole = some_batch(manifest, blocks=items)
    whole = whole.with_items(probability=torch.linspace(0.1, 1, len(whole)))
    return [whole[begin : begin + items] for begin in range(UPDATES)]


def trained(updater, batches):
    """The learning rate falls, and the image statistics move, as it goes."""
    torch.manual_seed(0)
    outcomes = []
    for updates, batch in enumerate(batches):
        updater.objective.progress = updates / len(batches)
        outcomes.append(updater.update(batch, updates))
    return outcomes


def assert_same_as_plain(updater, found, manifest, batches, device=CPU):
    plain = build_updater(without_graphs(manifest), device)
    for outcome, expected in zip(found, trained(plain, batches), strict=True):
        assert outcome.ids == expected.ids
        assert outcome.priorities == pytest.approx(expected.priorities, rel=2e-3, abs=1e-4)
        assert outcome.statistics == pytest.approx(expected.statistics, rel=2e-3, abs=1e-4)
    assert "graph_capture is false" in plain.capture_refusal
    states = (persistent_tensors(each.objective) for each in (updater, plain))
    torch.testing.assert_close(*states, rtol=1e-2, atol=1e-3)


SPECIAL = ["recurrent ppo", "rnd-ppo training on a few steps", "mpo with torques", "ppo on teams"]
SPECIAL += ["poca on teams", "recurrent poca on teams", "ngu with a mask", "btr with noisy iqn"]
SPECIAL += ["sac on vectors", "r2d2 with shifts and munchausen"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", [*(f"{agent} on images" for agent in BUILT_IN), *SPECIAL])
def test_captured_updates_equal_plain_ones(case, device, monkeypatch):
    """The captured side computes every row, as on a GPU. The plain side skips as a CPU does."""
    assert case in CASES
    manifest = manifest_of(case)
    batches, updater = batches_of(manifest), build_updater(manifest, device)
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "MAX_CPU_GRAPH_BYTES", 2**30)
        for module in (indexing, on_policy_network):
            patch.setattr(module, "is_free_to_read", lambda _: False)
        found = trained(updater, batches)
    assert updater.is_captured, updater.capture_refusal
    assert_same_as_plain(updater, found, manifest, batches, device)


@pytest.fixture(scope="module")
def manifest():
    return small_manifest("Noise", agent={"name": "dqn"})


@pytest.fixture(scope="module")
def batches(manifest):
    return batches_of(manifest, items=8)


def with_loss(manifest, change, device=CPU):
    """`change` gets the losses, and the updates so far as a Python number."""
    updater, updates = build_updater(manifest, device), []
    loss, updater.objective.after_update = updater.objective.loss, updates.append
    updater.objective.loss = lambda part: Loss(change(loss(part).items, len(updates)))
    return updater


@pytest.mark.parametrize("device", DEVICES)
def test_a_graph_that_froze_a_value_is_dropped_with_a_warning(manifest, batches, device, caplog):
    manifests = manifest, without_graphs(manifest)
    pair = [with_loss(each, lambda x, updates: x * (1 + updates), device) for each in manifests]
    found, expected = ([x.statistics["loss"] for x in trained(each, batches)] for each in pair)
    assert found == pytest.approx(expected, rel=1e-3)
    assert not pair[0].is_captured
    assert "gradients" in caplog.text and "differ from a plain step's" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_a_loss_that_reads_a_value_trains_without_a_graph(manifest, batches, device):
    updater = with_loss(manifest, lambda losses, _: losses * (losses.sum().item() > -1), device)
    assert all(trained(updater, batches))
    assert "reads a tensor's values on the host" in updater.capture_refusal


def test_a_failed_capture_leaves_the_weights_as_they_were(manifest, batches, monkeypatch):
    def run_and_fail(function, device):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    updater = build_updater(manifest, CPU)
    monkeypatch.setattr("rlfleet.learner.captured_step.capture", run_and_fail)
    assert_same_as_plain(updater, trained(updater, batches), manifest, batches)
    assert "the capture failed (operation not permitted" in updater.capture_refusal


def test_a_captured_step_skips_bad_numbers(manifest, batches):
    updater = build_updater(manifest, CPU)
    trained(updater, batches)
    before = {name: x.clone() for name, x in persistent_tensors(updater.objective).items()}
    spoiled = batches[0].with_items(probability=torch.full((8,), torch.nan))
    assert updater.is_captured and updater.update(spoiled, 100) is None
    torch.testing.assert_close(persistent_tensors(updater.objective), before, rtol=0, atol=0)
    assert updater.update(batches[0], 100) is not None


def test_batches_share_buffers_only_if_the_objective_allows(manifest, batches):
    updater = build_updater(manifest, CPU)
    assert updater.load(batches[0]) is updater.load(batches[1])
    updater.objective.is_capturable = False
    kept = updater.load(batches[0])
    updater.load(batches[1])
    assert kept.items["id"].tolist() == batches[0].items["id"].tolist()


def short_of_memory(updater, most_items):
    """Its passes run out of memory beyond `most_items[0]` items."""
    loss = updater.objective.loss

    def limited(part):
        if len(part) > most_items[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss(part)

    updater.objective.loss = limited


def test_a_graph_gives_up_its_memory_first_and_comes_back(manifest, batches, monkeypatch):
    monkeypatch.setattr(micro_batching, "REGROWTH_UPDATES", 2)
    updater, failures = build_updater(manifest, CPU), [torch.OutOfMemoryError()]
    trained(updater, batches)
    size, prepare = updater.micro_batch_size, updater.objective.prepare

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return prepare(*arguments)

    updater.objective.prepare = fail_once
    assert updater.is_captured and updater.update(batches[0], UPDATES) is not None
    assert updater.micro_batch_size == size and "not enough memory" in updater.capture_refusal
    trained(updater, batches)
    assert updater.is_captured


def test_a_statistic_that_is_not_a_number_does_not_hold_up_the_check(manifest, batches):
    updater = build_updater(manifest, CPU)
    loss = updater.objective.loss
    nothing = {"mean_of_nothing": torch.full((8,), torch.nan)}
    updater.objective.loss = lambda part: Loss(loss(part).items, statistics=nothing)
    assert all(trained(updater, batches)) and updater.is_captured


def test_a_learning_rate_that_is_a_tensor_follows_its_scheduler():
    weight = torch.nn.Parameter(torch.zeros(1))
    adam = torch.optim.Adam([weight], lr=torch.tensor(0.5), fused=True)
    stepper = OptimizerStepper([adam], max_gradient_norm=1.0)
    adam.param_groups[0]["lr"].fill_(0.125)
    weight.grad = torch.ones(1)
    stepper.load_learning_rates()
    stepper.step(torch.zeros(()))
    assert weight.item() == pytest.approx(-0.125)


def test_a_copy_to_another_device_cannot_be_captured():
    with pytest.raises(CannotCapture, match="between the host and the device"):
        capture(lambda: torch.ones(2).to("meta"), CPU)


def test_the_micro_batch_grows_back_and_is_captured_again(batches, monkeypatch):
    monkeypatch.setattr(micro_batching, "REGROWTH_UPDATES", 5)
    manifest = small_manifest("Noise", agent={"name": "dqn", "batch_size": 8})
    updater, most_items, sizes = build_updater(manifest, CPU), [2], []
    short_of_memory(updater, most_items)
    for updates in range(16):
        updater.update(batches[0], updates)
        sizes.append(updater.micro_batch_size)
    # While the shortage lasts, it tries after 5 updates, and then after 10.
    assert [updates for updates, size in enumerate(sizes, 1) if size > 2] == [5, 15]
    most_items[0] = 8
    for updates in range(45):
        updater.update(batches[0], updates)
    assert (updater.micro_batch_size, updater.is_captured) == (8, True)


def test_a_cpu_graph_follows_its_inputs_through_views_and_changes_in_place():
    values = torch.arange(6.0)

    def work():
        doubled = (2 * values).view(2, 3).t_()
        return doubled.add_(torch.arange(2)).max(0).values, torch.zeros(()).add_(values.sum())

    (largest, total), replay = capture(work, CPU)
    values.neg_()
    replay()
    assert (largest.tolist(), total.item()) == ([0, -5], -15)


def test_a_large_step_is_not_captured_on_a_cpu():
    with pytest.raises(CannotCapture, match="too large"):
        capture(lambda: torch.ones(graphs.MAX_CPU_GRAPH_BYTES), CPU)
