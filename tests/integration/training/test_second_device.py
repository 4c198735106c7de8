"""Whole runs on a pretend second device, which fails on a misplaced tensor and counts each wait of the host."""

import json
import subprocess
import sys

import pytest
import transformers

from tests.helpers.files import ROOT, read_lines
from tests.helpers.models import tiny_tokenizer
from tests.helpers.runs import toy_flags

STEPS = 2
UPDATES = 2  # in each step
EPISODES = 8  # in each step
COPYING = {
    "lora": {"Weights.save_adapter", "write_state"},
    "full_bf16": {
        "Weights.save_merged",
        "write_state",
        "Weights.swap_weights",
        "DataParallel.move",
        "RewardModel.__call__",
    },
}
VARIANTS = {
    "lora": ("qwen3", "--compute.precision=fp32 --config=cispo"),
    "auto_full": ("llama", "--optim.lr=auto --lora.rank=0 --curriculum.search=2 --curriculum.solved_reward=9"),
    "full_bf16": (
        "mixed_windows",
        "--compute.precision=bf16 --lora.rank=0 --optim.lr=1e-3 --loss.name=gspo --compute.micro_batch_tokens=40 "
        "--compute.offload=optimizer --compute.offload=reference --compute.offload=reward_model",
    ),
    "ppo_off_the_tree": ("softcap", "--compute.precision=bf16 --loss.name=ppo"),
}


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """For each variant: its folder, its flags, and the counts of its first two steps. A third was then resumed."""
    reward_model = tmp_path_factory.mktemp("reward")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    classifier.save_pretrained(reward_model)
    tiny_tokenizer().save_pretrained(reward_model)

    folders = {}
    flags = {}
    commands = []
    for name, (kind, own_flags) in VARIANTS.items():
        folders[name] = tmp_path_factory.mktemp(name)
        flags[name] = [*toy_flags(folders[name], tiny(kind), STEPS), f"--reward.model={reward_model}"]
        flags[name] += ["--loss.beta=0.1", "--optim.minibatch=1", "--eval.every=0", "--tool.builtin=false"]
        flags[name] += own_flags.split()
        on_device = [*flags[name], "--compute.device=pretend"]
        commands += [on_device, [*on_device, "--resume", f"--steps={STEPS + 1}"]]

    command = [sys.executable, "-m", "tests.helpers.pretend_runs"]
    process = subprocess.run(command, input=json.dumps(commands), cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results = json.loads(process.stdout.splitlines()[-1])
    assert [result["status"] for result in results] == [0] * len(commands), process.stderr
    return {name: (folders[name], flags[name], counts) for name, counts in zip(VARIANTS, results[::2], strict=True)}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_run_samples_scores_updates_saves_and_resumes_there(runs, name):
    folder, _, _ = runs[name]
    lines = read_lines(folder / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    for line in lines:
        assert line["grad_norm"] > 0
        assert line["logprob_gap_mean"] < 0.03
        assert line["reward/model"] != 0
    assert lines[-1]["kl"] > 0


def test_in_fp32_it_learns_what_the_cpu_learns(runs, cli, tmp_path):
    folder, flags, _ = runs["lora"]
    assert cli(*flags, f"--out={tmp_path}/run")[0] == 0
    on_device = read_lines(folder / "run/metrics.jsonl")
    for actual, expected in zip(on_device, read_lines(tmp_path / "run/metrics.jsonl"), strict=False):
        for figure in ("reward", "loss", "grad_norm"):
            assert actual[figure] == pytest.approx(expected[figure], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", ["lora", "full_bf16"])
def test_the_host_waits_once_for_each_sampling_pass_and_a_few_times_for_each_update(runs, name):
    _, _, counts = runs[name]
    reads = counts["reads"]
    assert reads.pop("sample_tokens") == counts["_step"]

    updates = STEPS * UPDATES
    # The log-probs before and in an update, the reference's, and those that tell how far a step has moved.
    assert reads.pop("download") <= 2 * updates + 2 * STEPS
    assert reads.pop("DataParallel.item") == updates  # the gradient's norm
    assert reads.pop("Learner.forward_backward") <= 5 * updates  # one for each metric
    assert reads.pop("RewardModel._score") <= 2 * STEPS * EPISODES  # for each pass: its last token, and its scores

    # What is left are the copies of whole tensors that saving and offloading ask for.
    assert reads.keys() <= COPYING[name]


def test_in_half_precision_the_head_multiplies_half_inputs_into_fp32(runs):
    assert "mm_with_fp32_output" not in runs["lora"][2]
    counts = runs["full_bf16"][2]
    assert counts["mm_with_fp32_output"] > counts["_step"]  # in each sampling pass, and in the updates
