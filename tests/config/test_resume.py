import pytest

from rlfleet.config.resume import resolve_in_folder
from rlfleet.core.errors import Refusal
from rlfleet.core.run_folder import RunFolder


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    choices = {"agent": {"name": "r2d2", "batch_size": 5}, "env": {"name": "Pong"}}
    folder.save_manifest(resolve_in_folder(folder, choices).manifest)
    return folder


def test_a_resume_keeps_the_runs_settings_and_takes_changes(folder):
    stored = folder.load_manifest()
    assert resolve_in_folder(folder, {}).manifest == stored
    changed = resolve_in_folder(folder, {"env": "ALE/Pong-v5", "run": {"steps": "20M"}}).manifest
    assert (changed.run_id, changed.table.batch_size) == (stored.run_id, 5)
    assert changed.settings.run.steps == 20_000_000


def test_an_edit_of_config_yaml_takes_effect(folder):
    folder.config.write_text(folder.config.read_text().replace("batch_size: 5", "batch_size: 7"))
    assert resolve_in_folder(folder, {}).manifest.table.batch_size == 7


@pytest.mark.parametrize(
    ("choices", "difference"),
    [
        ({"env": "CartPole-v1"}, "env.name: the run has pong, but you asked for CartPole-v1"),
        ({"run": {"preset": "paper"}}, "run.preset: the run has fast"),
        (
            {"agent": {"network": {"lstm_size": 8}}},
            "lstm_size: the run has 128, but you asked for 8",
        ),
        ({"agent": {"sequence_length": 12}}, "window.length: the run has 8"),
        ({"env": {"kwargs": {"frameskip": 2}}}, "frameskip: the run has 4"),
    ],
)
def test_incompatible_settings_are_refused_with_the_difference(folder, choices, difference):
    with pytest.raises(Refusal, match=difference):
        resolve_in_folder(folder, choices)


def test_checkpoints_without_a_manifest_are_not_adopted(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(Refusal, match=r"checkpoints but no manifest\.json"):
        resolve_in_folder(RunFolder(tmp_path), {"agent": "r2d2", "env": "pong"})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "Upgrade rlfleet"),
        ("{", "", "not a valid manifest"),
    ],
)
def test_an_unreadable_manifest_is_refused(folder, old, new, message):
    folder.manifest.write_text(folder.manifest.read_text().replace(old, new))
    with pytest.raises(Refusal, match=message):
        resolve_in_folder(folder, {})
