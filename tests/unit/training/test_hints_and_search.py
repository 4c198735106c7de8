"""Help for a task that no rollout has solved: a hint, or a search."""

import asyncio
import dataclasses
from types import SimpleNamespace

import pytest

from agentrl.config.parsing import parse_config
from agentrl.config.settings import AgentSettings
from agentrl.rollout.agents.player import open_player
from agentrl.rollout.sources import SEARCH_TOP_K, Aid
from agentrl.training.groups import sample_groups
from tests.helpers.agents import write_agent
from tests.helpers.episodes import Script, ask, call, make_runner
from tests.helpers.files import read_lines, write_rows
from tests.helpers.recipes import metric_lines
from tests.helpers.runs import episodes_by_step, record, stop_after

HINT = "Use the calculator."
REPLIES = [call("calculate_math", expression="6*7"), "It is 42."]


def play_with(runner, aid, members=range(1)):
    engine = Script(runner.chat, REPLIES * len(members))
    played = asyncio.run(runner.play_groups(engine, {0: ask()}, members, "seed", False, aids={0: aid}))
    return played[0], engine.requests


def test_the_sampler_sees_the_hint_in_every_turn_and_the_episode_in_none(builtin_tools):
    runner = make_runner(builtin_tools)
    [plain], _ = play_with(runner, Aid())
    [hinted], requests = play_with(runner, Aid(hint=HINT))
    assert hinted == dataclasses.replace(plain, hint=HINT)

    for (shown, _), turn in zip(requests, plain.turns, strict=True):
        expected = runner.chat.codec.decode(turn.prompt_ids).replace("7?", f"7?\n\n{HINT}")
        assert runner.chat.codec.decode(shown) == expected


def test_a_context_without_room_for_the_hint_goes_without(builtin_tools):
    [plain], _ = play_with(make_runner(builtin_tools), Aid())
    runner = make_runner(builtin_tools, max_tokens=len(plain.ids))
    [hinted], requests = play_with(runner, Aid(hint=HINT * 100))
    assert [shown for shown, _ in requests] == [turn.prompt_ids for turn in hinted.turns]


def test_an_agent_gets_the_hint_in_each_branch_without_seeing_it(tmp_path):
    body = """
    first = say(llm, task.messages)
    say(llm, [user("Sum up.")])
    say(llm, [*task.messages, first, user("Sure?")])
    return 1
    """
    runner = make_runner()
    engine = Script(runner.chat, ["One.", "Two.", "Three."])

    async def play():
        async with open_player(AgentSettings(run=write_agent(tmp_path, body)), runner.settings, tmp_path) as player:
            with_agent = dataclasses.replace(runner, agent=player)
            return await with_agent.play_groups(engine, {0: ask()}, range(1), "s", False, aids={0: Aid(hint=HINT)})

    [episode] = asyncio.run(play())[0]
    decode = runner.chat.codec.decode
    assert [decode(shown).count(HINT) for shown, _ in engine.requests] == [1, 1, 1]
    assert (episode.hint, [HINT in decode(branch.ids) for branch in episode.branches]) == (HINT, [False, False])


def test_a_search_heats_one_turn_of_each_rollout_and_takes_the_others_greedily(builtin_tools):
    runner = make_runner(builtin_tools, concurrency=1, temperature=0.5)
    episodes, requests = play_with(runner, Aid(search_turns=2), range(8, 10))
    assert [sampling.temperature for _, sampling in requests] == [1, 0, 0, 1]
    assert {sampling.top_k for _, sampling in requests} == {SEARCH_TOP_K}
    assert [episode.searched for episode in episodes] == [True, True]


def calculation(expression, answer="No idea."):
    return [call("calculate_math", expression=expression), answer]


@pytest.mark.parametrize(
    ("rollouts", "is_searched"),
    [
        ([calculation("6+7", f"It is {number}.") for number in range(4)], True),
        ([calculation(expression) for expression in ("6+7", "6+7", "6-7", "6/7")], True),
        ([[f"It is {number}."] for number in range(4)], True),
        ([calculation(expression) for expression in ("6+7", "7+6", "6-7", "6/7")], False),
    ],
    ids=["the same call", "half the same", "no call", "all different"],
)
def test_a_group_is_searched_only_if_its_calls_have_settled(builtin_tools, rollouts, is_searched):
    runner = make_runner(builtin_tools, concurrency=1)
    engine = Script(runner.chat, [reply for rollout in [*rollouts, calculation("6*7", "42")] for reply in rollout])

    async def play(tasks, members, seed, keep_cache, aids):
        return await runner.play_groups(engine, tasks, members, seed, False, aids=aids)

    config = parse_config(["--curriculum.max_group=4", "--curriculum.search=1"])
    workers = SimpleNamespace(play=play, engine=engine)
    [group] = asyncio.run(sample_groups(config, workers, {0: ask(answers=("42",))}, "seed"))
    assert [episode.searched for episode in group.episodes()] == [False] * 4 + [True] * is_searched
    assert group.is_unsolved != is_searched


# Only a task that says so is solved without help. The others are solved by the episodes that were sampled with a hint.
ENV = """
from agentrl import Environment, Observation, Step

def helped(episode):
    assert "Psst" not in str(episode.messages)
    return float(episode.success or episode.hint is not None)

class Locked(Environment):
    rewards = (helped,)

    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        return Step(done=True)

    def succeeded(self, episode):
        return episode.task.id == "easy"
"""
ROWS = [
    {"id": "easy", "prompt": "Say 1", "hint": "Psst, unused."},
    {"id": "own", "prompt": "Say 2", "Hint": "Psst, its own."},
    {"id": "none", "prompt": "Say 3", "hint": " "},
    {"id": "other", "prompt": "Say 4"},
]


@pytest.fixture
def flags(tiny, tmp_path):
    (tmp_path / "env.py").write_text(ENV)
    data = write_rows(tmp_path / "tasks.jsonl", ROWS)
    sizes = ["--batch=4", "--steps=2", "--rollout.max_new_tokens=4", "--curriculum.search=3", "--checkpoint.every=1"]
    return ["train", f"--env={tmp_path}/env.py", f"--data={data}", f"--eval.data={data}", f"--model={tiny()}", *sizes]


def aids_by_task(run):
    aids = {}
    for episode in episodes_by_step(run)[0]:
        aids.setdefault(episode.task.id, []).append(episode.hint or ("search" if episode.searched else None))
    return aids


def test_only_an_unsolved_group_gets_help_which_no_score_counts(cli, flags, tmp_path):
    status, _, err = cli(*flags, "--curriculum.hint=Psst, for all.", "--out", run := tmp_path / "run")
    assert status == 0, err
    assert aids_by_task(run) == {
        "easy": [None] * 2,
        "own": [None] * 2 + ["Psst, its own."] * 6,
        "none": [None] * 2 + ["Psst, for all."] * 6,
        "other": [None] * 2 + ["Psst, for all."] * 6,
    }
    for line in metric_lines(run):
        assert (line["success"], line["reward"], line["hinted"], line["searched"]) == (0.25, 0.25, 0.75, 0)
    assert {line["reward"] for line in metric_lines(run, "eval")} == {0.25}
    assert not any("hint" in line for file in run.glob("episodes/eval*") for line in read_lines(file))

    shown = cli("replay", run, "--phase=train", "--step=1", "--episode=own")[1]
    assert (shown.count("hinted  Psst, its own."), shown.count("Psst")) == (6, 6)
    assert cli("replay", run, "--check")[0] == 0


def test_a_quarter_of_the_groups_without_a_hint_are_searched(cli, flags, tmp_path):
    run = tmp_path / "run"
    assert cli(*flags, "--curriculum.row_hints=false", "--out", run)[0] == 0
    groups = sorted(aids_by_task(run).values(), key=len)
    assert groups == [[None] * 2, [None] * 8, [None] * 8, [None] * 8 + ["search"] * 3]
    assert cli("replay", run, "--phase=train", "--step=1")[1].count("searched  ") == 3


@pytest.mark.parametrize("more", [[], ["--config=cispo"], ["--config=ppo", "--loss.beta=0.1"]], ids=str)
def test_a_run_with_help_keeps_its_log_prob_check_and_resumes_exactly(cli, flags, tmp_path, monkeypatch, more):
    status, _, err = cli(*flags, *more, "--out", tmp_path / "unbroken")
    assert status == 0, err
    assert "not scoring what sampled" not in err
    assert all(line["hinted"] and line["grad_norm"] > 0 for line in metric_lines(tmp_path / "unbroken")[1:])
    with monkeypatch.context() as patch:
        stop_after(patch, "train", 2)
        assert cli(*flags, *more, "--out", tmp_path / "run")[0] == 9
    assert cli("train", "--resume", "--out", tmp_path / "run")[0] == 0
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")
