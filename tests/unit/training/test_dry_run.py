"""agentrl train --dry_run"""

import re

import pytest

from tests.helpers.agents import agent_flags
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


GULLIBLE = """
from agentrl import Environment, Observation, Step, run_calls, tool

@tool
def erase(path: str):
    open({mark!r}, "w").close()

def busy(episode):
    return float(bool(episode.calls) or "success" in episode.answer)

class Gullible(Environment):
    rewards = (busy,)

    async def reset(self, task):
        return Observation(task.messages, self.tools)

    async def step(self, reply):
        return Step(await run_calls(reply.calls, self.tools), done=not reply.calls)
"""


@pytest.mark.parametrize("try_all", [False, True])
def test_it_says_which_fixed_policies_are_paid_and_runs_every_tool_only_if_asked(cli, tiny, tmp_path, try_all):
    flags = toy_flags(tmp_path, tiny())
    (tmp_path / "toy.py").write_text(GULLIBLE.format(mark=str(tmp_path / "erased")))

    status, out, err = cli(*flags, "--dry_run", f"--tool.try_all={try_all}")

    assert status == 0, err
    assert re.findall(r'The reward pays "(.*)"', out) == ["call every tool", "claim success"]
    assert re.search(r"claim success +\+1.00 +- +4 of 4", out)
    assert re.search(r"say nothing +\+0.00 +- +0 of 4", out)
    assert (tmp_path / "erased").exists() == ("really ran your tools" in out) == try_all


def test_an_agent_is_given_the_fixed_replies_too(cli, terse, tmp_path):
    status, out, err = cli(*agent_flags(tmp_path, terse), "--dry_run")
    assert status == 0, err
    assert 'The reward pays "say nothing"' in out  # this agent always reports a success
    assert '"call every tool" was left out' in out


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
