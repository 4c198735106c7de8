"""SFT and DPO, which learn from recorded replies, through the command."""

import math

import pytest
import torch
import transformers

from agentrl.model.loading import load_model
from tests.helpers.files import write_rows
from tests.helpers.models import plain_logprobs
from tests.helpers.recipes import NO, USER, YES, metric_lines, refusal_before_loading

PAIRS = [{"prompt": f"Is {number} a number?", "chosen": "Yes it is", "rejected": "No"} for number in range(40)]


@pytest.mark.parametrize(
    ("flags", "rows", "message"),
    [
        ("--config dpo", None, 'has no "chosen" reply'),
        ("--config dpo", [PAIRS[0], {"prompt": "a", "chosen": "b"}], 'row 2 has no "rejected"'),
        ("--config dpo", [{"prompt": "a", "chosen": "b", "rejected": 5}], "row 1: rejected[0]"),
        ("--config dpo", [{"prompt": "a", "chosen": [USER], "rejected": "b"}], "reply of the assistant"),
        ("--config dpo", [{"chosen": [USER, YES], "rejected": [USER | {"content": "?"}, NO]}], "same messages"),
        ("--config dpo", [{"chosen": "a", "rejected": "b"}], 'needs its "prompt"'),
        ("--config dpo", [{"prompt": "a", "chosen": "b", "rejected": "b"}], "the same reply"),
        ("--config dpo --loss.beta 0", PAIRS, "above 0"),
        ("--config sft", [{"messages": [USER, YES]}, {"messages": [USER]}], "1 of 2 rows"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_model_loads(cli, tiny, tmp_path, monkeypatch, flags, rows, message):
    assert message in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, flags, rows)


def test_dpo_starts_at_ln_2_and_learns_a_held_out_preference(cli, tiny, tmp_path):
    run = tmp_path / "run"
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    flags = ["--steps=4", "--batch=4", "--optim.lr=0.003"]
    status, out, err = cli("train", "--config=dpo", "--model", tiny(), "--data", data, *flags, "--out", run)
    assert status == 0, err
    assert "Mean loss" in out
    assert "warning" not in err

    steps = metric_lines(run)
    assert steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert steps[0]["margin"] == pytest.approx(0, abs=1e-4)
    assert steps[0]["accuracy"] == pytest.approx(0.5, abs=1e-4)
    assert steps[-1]["margin"] > 1

    before, after = metric_lines(run, "eval")
    assert before["rows"] >= 2
    assert f"Holding out {before['rows']} of the 40 rows" in err
    assert before["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert before["accuracy"] == pytest.approx(0.5, abs=1e-6)
    assert after["loss"] < 0.6
    assert after["accuracy"] == 1

    status, _, err = cli("replay", run, "--html", tmp_path / "report.html")
    assert status == 0, err


def naive_loss_on_replies(model_folder):
    """The mean cross-entropy of the two replies in USER, YES, USER, NO."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    question = "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n"
    ids = []
    reply_positions = []
    for prompt, reply in [(question, "Yes<|im_end|>"), ("\n" + question, "No<|im_end|>")]:
        ids += tokenizer.encode(prompt)
        reply_start = len(ids)
        ids += tokenizer.encode(reply)
        reply_positions += range(reply_start, len(ids))
    return -plain_logprobs(load_model(model_folder, torch.float32), ids, reply_positions).mean().item()


def test_sft_is_the_warm_start_and_its_loss_is_on_the_assistants_tokens(cli, tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [USER, YES, USER, NO]}])
    flags = ["train", "--model", tiny(), "--data", data, "--eval.every=0"]
    status, _, err = cli(*flags, "--config=sft", "--steps=1", "--batch=1", "--out", tmp_path / "sft")
    assert status == 0, err
    status, _, err = cli(
        *flags, "--steps=0", "--warm_start.steps=1", "--warm_start.batch=1", "--out", tmp_path / "warm"
    )
    assert status == 0, err

    [sft] = metric_lines(tmp_path / "sft")
    [warm_start] = metric_lines(tmp_path / "warm", "warm_start")
    assert sft["loss"] == warm_start["loss"]
    assert sft["grad_norm"] == warm_start["grad_norm"]
    assert sft["loss"] == pytest.approx(naive_loss_on_replies(tiny()), abs=1e-5)


def test_sft_reads_completions_holds_some_out_and_says_when_it_cuts(cli, tiny, tmp_path):
    run = tmp_path / "run"
    rows = [{"prompt": f"Say {number}", "completion": "Yes it is. " * 9} for number in range(30)]
    flags = ["--data", write_rows(tmp_path / "rows.jsonl", rows), "--steps=3", "--rollout.max_tokens=40"]
    status, _, err = cli("train", "--config=sft", "--model", tiny(), *flags, "--out", run)
    assert status == 0, err
    assert err.count("cut short") == 1

    before, after = metric_lines(run, "eval")
    assert f"Holding out {before['rows']} of the 30 rows" in err
    assert after["loss"] < before["loss"]


def test_sft_cuts_a_conversation_whose_last_prompt_would_not_fit(cli, tiny, tmp_path):
    run = tmp_path / "run"
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": [USER, YES] * 30}])
    flags = ["--data", data, "--steps=1", "--eval.every=0", "--rollout.max_tokens=60"]
    status, _, err = cli("train", "--config=sft", "--model", tiny(), *flags, "--out", run)
    assert status == 0, err
    assert metric_lines(run)[0]["cut"] == 1
