"""RUN/best/, and stopping early."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from agentrl.runs.best import best_step, is_out_of_patience
from agentrl.runs.records import read_info, read_status
from agentrl.training.evaluator import Evaluation, Evaluator
from tests.helpers.files import read_lines, write_rows
from tests.helpers.runs import toy_flags

ACCURACIES = [0.1, 0.6, 0.4, 0.5, 0.2, 0.3, 0.3]  # by step


@pytest.fixture
def flags(tiny, tmp_path, monkeypatch):
    async def evaluate(self, step):
        return Evaluation([], {"rows": 4, "reward": 0.0, "success": ACCURACIES[step], "accuracy": ACCURACIES[step]})

    monkeypatch.setattr(Evaluator, "evaluate", evaluate)
    return [*toy_flags(tmp_path, tiny(), steps=6), "--eval.every=1"]


def weights(folder):
    return {name: value.tolist() for name, value in load_file(folder / "adapter_model.safetensors").items()}


def test_a_run_without_gain_stops_keeps_its_best_model_and_can_go_on(cli, flags, tmp_path):
    run = tmp_path / "run"
    status, out, err = cli(*flags, "--eval.patience=2")
    assert status == 0, err
    assert (read_status(run), read_info(run)["finished"]) == ("stopped early", 3)
    assert f"at step 1, is in {run / 'best'}" in out
    assert weights(run / "best") == weights(run / "checkpoints/000001") != weights(run / "model")

    assert "raise --eval.patience" in cli(*flags, "--resume")[2]
    assert read_lines(run / "metrics.jsonl")[-1]["step"] == 3

    # As a run of a release that wrote no best/.
    shutil.rmtree(run / "best")
    write_rows(run / "run.json", [{name: value for name, value in read_info(run).items() if name != "best"}])
    assert cli("export", run, "--step=best", "--model", tmp_path / "older")[0] == 0
    assert cli(*flags, "--resume", "--eval.patience=9")[0] == 0
    assert (read_status(run), read_info(run)["finished"]) == ("finished", 6)
    assert weights(run / "best") == weights(run / "checkpoints/000001")


def test_the_best_model_needs_no_checkpoint_and_loads_in_transformers(cli, flags, tmp_path):
    assert cli(*flags, "--steps=2", "--checkpoint.every=0")[0] == 0
    assert cli("export", tmp_path / "run", "--step=best", "--model", tmp_path / "merged")[0] == 0
    moved = shutil.move(tmp_path / "run/best", tmp_path / "elsewhere")

    folders = (moved, tmp_path / "merged", tmp_path / "run/model")
    ids = transformers.AutoTokenizer.from_pretrained(moved)("Say 1", return_tensors="pt").input_ids
    best, merged, last = (transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits for folder in folders)
    assert torch.allclose(best, merged, atol=1e-4)
    assert not torch.allclose(best, last, atol=1e-4)


def test_equalling_the_best_is_no_gain():
    history = [{"phase": "eval", "step": step, "reward": 1.0, "answer_accuracy": 0.5} for step in range(3)]
    assert [is_out_of_patience(history, patience) for patience in (2, 3, None)] == [True, False, False]


def test_an_evaluation_does_not_win_by_dropping_tasks():
    def line(step, solved, dropped):
        rows = 8 - dropped
        return {
            "phase": "eval",
            "step": step,
            "reward": 0,
            "rows": rows,
            "dropped": dropped,
            "answer_accuracy": solved / rows,
        }

    assert best_step([line(0, 7, 0), line(1, 6, 2)]) == 0
    assert best_step([line(0, 5, 0), line(1, 6, 2)]) == 1


def test_patience_and_best_need_evaluations(cli, flags, tmp_path):
    assert "needs an eval.every" in cli(*flags, "--eval.patience=1", "--eval.every=0")[2]
    assert "needs held-out tasks" in cli(*flags, "--eval.patience=1", "--eval.data=heldout")[2]
    assert cli(*flags, "--steps=0", "--eval.every=0")[0] == 0
    assert "no best step" in cli("export", tmp_path / "run", "--step=best", "--model", tmp_path / "merged")[2]
