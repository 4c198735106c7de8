"""agentrl train --dry_run"""

import re

from tests.helpers.files import contents, write_rows
from tests.helpers.runs import toy_flags


def test_it_shows_a_prompt_and_estimates_and_writes_nothing(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    flags = toy_flags(tmp_path, tiny(), steps=500)
    before = contents(tmp_path)

    status, out, err = cli(*flags, "--dry_run", "--batch=40", "--eval.every=200", "--track=swanlab")

    assert status == 0, err
    assert re.search(r"<\|im_start\|>user\nSay \d<\|im_end\|>\n<\|im_start\|>assistant", out)
    assert "Training: 500 ×" in out
    assert "Evaluation: 4 ×" in out
    assert 0.1 < float(re.search(r"Estimated memory: ([\d.]+) GB", out)[1]) < 24
    assert contents(tmp_path) == before
    assert not (tmp_path / "run").exists()


def test_it_refuses_what_the_run_would_come_to_only_later(cli, tiny, tmp_path):
    flags = toy_flags(tmp_path, tiny())
    held_out = write_rows(
        tmp_path / "held_out.jsonl", [{"prompt": f"{n}"} for n in range(50)] + [{"prompt": "§" * 3000}]
    )

    status, _, err = cli(*flags, "--dry_run", f"--eval.data={held_out}", "--rollout.skip_long=0")
    assert (status, "task 51 is too long" in err) == (2, True)
    assert "already exists" in cli(*flags, "--dry_run", f"--out={tmp_path}")[2]


def test_it_says_that_it_cant_time_steps_which_overlap(cli, tiny, tmp_path):
    flags = [*toy_flags(tmp_path, tiny()), "--dry_run", "--rollout.partial=0.5", "--rollout.staleness=2"]
    assert "may be much faster" in cli(*flags)[1]


def test_it_takes_supervised_runs_too(cli, tiny, tmp_path):
    conversation = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "Yes."}]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": conversation}])
    status, out, err = cli("train", "--config=sft", "--model", tiny(), "--data", data, "--eval.every=0", "--dry_run")

    assert status == 0, err
    assert "Well?" in out
    assert "Evaluation" not in out
