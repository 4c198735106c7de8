"""Stopping and going on. The tiny model's weights change at every step."""

import itertools
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from agentrl.algorithms.optimizer import Optimizer
from agentrl.algorithms.trainer import Trainer
from agentrl.config.settings import OptimSettings
from agentrl.engines.local.engine import LocalEngine
from agentrl.runs.best import best_step
from tests.helpers.files import contents, read_lines, write_rows
from tests.helpers.models import make_policy
from tests.helpers.runs import SLOW_ENV, record, resumable_flags, stop_after, toy_flags


@pytest.fixture
def flags(tiny, tmp_path):
    return resumable_flags(tmp_path, tiny())


@pytest.mark.parametrize(
    ("phase", "step", "more"),
    [
        ("warm_start", 3, ""),
        ("eval", 0, ""),
        ("train", 4, "--compute.precision=fp16"),
        ("eval", 6, "--model={adapter}"),
        ("train", 4, "--config=ppo --loss.kl=reward --loss.entropy=0.01 --optim.epochs=2"),
        ("train", 1, "--config=ppo --critic.model={moe}"),
        ("train", 4, "--config=ppo --critic.model=policy --critic.warmup=3 --compute.precision=fp16"),
        ("train", 4, "--config=dpo --data={pairs} --eval.data={pairs}"),
        ("train", 4, "--config=sft"),
        ("train", 4, "--model={moe} --lora.rank=0 --optim.lr=0.001 --warm_start.lr=0.01"),
    ],
)
def test_resuming_from_each_phase_with_each_kind_of_weights(cli, flags, tiny, tmp_path, monkeypatch, phase, step, more):
    make_policy(tiny()).save(tmp_path / "adapter")
    pairs = write_rows(
        tmp_path / "pairs.jsonl", [{"prompt": f"Say {i}", "chosen": str(i), "rejected": "no"} for i in range(5)]
    )
    flags += more.format(adapter=tmp_path / "adapter", moe=tiny("moe"), pairs=pairs).split()
    assert cli(*flags, "--out", tmp_path / "unbroken")[0] == 0
    with monkeypatch.context() as patch:
        stop_after(patch, phase, step)
        assert cli(*flags, "--out", tmp_path / "run")[0] == 9
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"phase": "tra')
    status, _, err = cli("train", "--resume", "--out", tmp_path / "run")
    assert status == 0, err
    assert "Resuming after" in err, err
    assert "Changed" not in err, err
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")


def test_the_loss_scale_is_restored(tiny):
    first, second = (Optimizer(make_policy(tiny(), precision="fp16"), OptimSettings()) for _ in range(2))
    first.backward(next(iter(first.parameters.values())).sum() * torch.inf)
    assert first.step(0.1) is None
    second.restore(first.state())
    assert second.state()["scaler/scale"] == first.state()["scaler/scale"] == 2**15


def test_the_first_resumed_request_sees_the_saved_weights_and_an_empty_cache(cli, flags, tmp_path, monkeypatch):
    flags += ["--optim.final_lr_ratio=1", "--eval.every=0"]  # a flat schedule, which does not depend on --steps
    assert cli(*flags, "--steps=4", "--out", tmp_path / "unbroken")[0] == 0
    run = tmp_path / "run"
    assert cli(*flags, "--steps=2", "--out", run)[0] == 0
    saved, seen, generate = load_file(run / "model/adapter_model.safetensors"), [], LocalEngine.generate

    def spying(engine, *request):
        seen.append((sum(p.sum().item() for p in engine._policy.parameters.values()), engine.cache, engine._version))
        return generate(engine, *request)

    monkeypatch.setattr(LocalEngine, "generate", spying)
    status, _, err = cli("train", "--resume", "--out", run, "--steps=4")
    assert status == 0
    assert "steps: 2 -> 4" in err
    assert seen[0] == (pytest.approx(sum(p.sum().item() for p in saved.values()), rel=1e-12), None, 2)
    assert record(run) == record(tmp_path / "unbroken")


@pytest.fixture
def stopped(cli, flags, tmp_path, monkeypatch):
    """A run with its last checkpoint at step 4, and a record up to step 5."""
    with monkeypatch.context() as patch:
        stop_after(patch, "train", 6)
        assert cli(*flags, "--out", tmp_path / "run")[0] == 9
    return tmp_path / "run"


def test_changes_are_named_and_those_that_cannot_work_leave_the_run_untouched(cli, stopped, tmp_path):
    before = contents(stopped)
    for flag, message in {
        "--lora.rank=2": "lora.rank (16 -> 2)",
        "--steps=3": "at step 4",
        "--tools=x": "no file",
    }.items():
        status, _, err = cli("train", "--resume", "--out", stopped, flag)
        assert status == 2
        assert message in err
        assert contents(stopped) == before
    assert cli("train", "--resume")[0] == cli("train", "--out", stopped)[0] == 2
    with (tmp_path / "tasks.jsonl").open("a") as file:
        file.write('{"question": "New"}\n')
    status, _, err = cli("train", "--resume", "--out", stopped, "--optim.lr=0.02", "--checkpoint.keep=9", "--debug")
    assert status == 0
    assert "optim.lr: 0.01 -> 0.02" in err
    assert "tasks.jsonl: its content differs" in err
    assert [change["step"] for change in read_lines(stopped / "run.json")[0]["changes"]] == [4, 4]
    before = contents(stopped)
    status, out, err = cli("train", "--resume", "--out", stopped)
    assert status == 0
    assert "is finished" in err
    assert "Mean reward" in out
    assert contents(stopped) == before


@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, flags, stopped, tmp_path, damage):
    file = stopped / "checkpoints/000004" / {"flip": "adapter_model.safetensors"}.get(damage, "trainer/state.json")
    data = file.read_bytes()
    file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:] if damage == "flip" else data[:20])
    if damage == "delete":
        file.unlink()
    status, _, err = cli("train", "--resume", "--out", stopped)
    assert status == 0
    assert "000004 is damaged" in err
    assert "Resuming after step 2" in err
    assert cli(*flags, "--out", tmp_path / "unbroken")[0] == 0
    assert record(stopped) == record(tmp_path / "unbroken")
    assert (stopped / "damaged/000004").is_dir()


def test_the_last_checkpoints_and_the_best_are_kept(cli, flags, tmp_path):
    falling = "[-e.turns[0].policy_version ** 2 / 99 + e.turns[0].policy_version / 16 for e in episodes] #"
    (tmp_path / "toy.py").write_text(SLOW_ENV.replace("[sum(", falling))
    more = ["--steps=10", "--eval.every=3", "--checkpoint.keep=2", "--out", tmp_path / "run"]
    assert cli(*flags, *more)[0] == 0
    assert best_step(read_lines(tmp_path / "run/metrics.jsonl")) == 3
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["000003", "000008", "000010"]
    assert {path.suffix for path in contents(tmp_path / "run/checkpoints")} == {".safetensors", ".json", ".jinja"}


def test_a_disk_that_takes_no_more_keeps_the_last_good_checkpoint(cli, flags, stopped, tmp_path):
    good = contents(stopped / "checkpoints/000004")
    size = (stopped / "checkpoints/000004/trainer/state.safetensors").stat().st_size - 1
    command = [sys.executable, "-m", "agentrl", "train", "--resume", "--out", stopped, "--checkpoint.keep=1"]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
    )
    assert done.returncode == 1, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert f"The last checkpoint is {stopped}/checkpoints/000004" in done.stderr
    assert contents(stopped / "checkpoints/000004") == good
    assert list(stopped.rglob("*.partial")) == []
    assert cli("train", "--resume", "--out", stopped)[0] == cli(*flags, "--out", tmp_path / "unbroken")[0] == 0
    assert record(stopped) == record(tmp_path / "unbroken")


def test_a_gradient_that_is_not_finite_skips_its_step_and_is_counted(cli, tiny, tmp_path, monkeypatch):
    accumulate, seen = Trainer.forward_backward, []

    def spoiled(trainer, *arguments, **options):
        seen.append(trainer.policy.snapshot())
        result = accumulate(trainer, *arguments, **options)
        if len(seen) == 2:
            next(iter(trainer.policy.parameters.values())).grad[0, 0] = torch.nan
        return result

    monkeypatch.setattr(Trainer, "forward_backward", spoiled)
    status, _, err = cli(*toy_flags(tmp_path, tiny(), 4), "--eval.every=0")
    assert status == 0
    assert "Step 2: skipped 1 updates" in err
    assert [line["skipped_updates"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [0, 1, 0, 0]
    moved = [not all(map(torch.equal, a.values(), b.values())) for a, b in itertools.pairwise(seen)]
    assert moved == [True, False, True]
