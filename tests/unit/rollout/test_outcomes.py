"""How an episode counts, over generated batches: in an environment or an agent, from the policy or an API model."""

import asyncio
import contextlib
import dataclasses
import random
from statistics import fmean

import pytest

from agentrl import Call, Environment, Observation, Reply, Step, StopReason, Task
from agentrl.algorithms.advantages import estimate_advantages
from agentrl.config.settings import AGENT_TERM, AgentSettings, LossSettings, RewardSettings
from agentrl.engines.clients.interface import LlmReply
from agentrl.rollout.agents.player import open_player
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.rewards.terms import solves
from agentrl.rollout.runner import ApiRunner
from agentrl.runs.best import eval_rank
from agentrl.runs.episodes import read_stored
from agentrl.runs.monitor.metrics import reward_metrics
from agentrl.training.evaluation.report import held_out_metrics
from tests.helpers.agents import write_agent
from tests.helpers.episodes import Script, ask, make_runner, play
from tests.helpers.files import read_lines, write_rows
from tests.helpers.runs import toy_flags

# A task's fate says how its episode ends. Its `pay` is the reward of one that is graded.
FATES = ("succeeds", "fails", "only graded", "ungraded", "runs out", "breaks")

AGENT = """
fate, pay = task.extra["fate"], task.extra["pay"]
say(llm, task.messages)
while fate == "runs out":
    say(llm, task.messages)
if fate == "breaks":
    raise KeyError("broken")
return None if fate == "ungraded" else {"reward": pay, "success": {"succeeds": True, "fails": False}.get(fate)}
"""


def pay(episode):
    return None if episode.task.extra["fate"] == "ungraded" else episode.task.extra["pay"]


class Fated(Environment):
    rewards = (pay, "unfinished")

    async def reset(self, task):
        self.fate = task.extra["fate"]
        return Observation(task.messages)

    async def step(self, reply):
        if self.fate == "breaks":
            raise KeyError("broken")
        return Step([{"role": "user", "content": "More."}], done=self.fate != "runs out")

    def succeeded(self, episode):
        return {"succeeds": True, "fails": False, "runs out": False}.get(self.fate)


class ApiModel:
    async def complete(self, request):
        return LlmReply(Reply("Hi.", text="Hi."), False, {"role": "assistant", "content": "Hi."})


def fated(fates, pays):
    pairs = enumerate(zip(fates, pays, strict=True))
    return [Task(str(number), ask().messages, extra={"fate": fate, "pay": pay}) for number, (fate, pay) in pairs]


def play_batches(folder, batches, with_agent=True, from_api=False):
    """For each batch of tasks, a group of at most one episode for each."""
    runner = make_runner(env=Fated, turns=2)
    if with_agent:
        runner.env_specs[""] = dataclasses.replace(
            runner.env_specs[""], scorer=Scorer((), RewardSettings(), [AGENT_TERM])
        )

    async def main():
        settings = AgentSettings(run=write_agent(folder, AGENT))
        async with open_player(settings, runner.settings, folder) if with_agent else contextlib.nullcontext() as agent:
            if from_api:
                api = ApiRunner(runner.env_specs, ApiModel(), runner.settings, 4, agent)
                return [await api.sample(tasks, 1, "seed", greedy=True) for tasks in batches]
            policy = dataclasses.replace(runner, agent=agent)
            return [await policy.sample(Script(runner.chat, ["Hi."] * 99), tasks, 1, "seed") for tasks in batches]

    return asyncio.run(main())


def advantages_of(group, estimator):
    [by_episode] = estimate_advantages([group], LossSettings(advantage=estimator), solves)
    return [turns[0] for turns in by_episode]


@pytest.mark.parametrize("from_api", [False, True], ids=["policy", "api"])
@pytest.mark.parametrize("with_agent", [False, True], ids=["environment", "agent"])
def test_each_episode_counts_in_just_the_scores_that_its_ending_tells(tmp_path, with_agent, from_api):
    rng = random.Random(0)
    batches = []
    for _ in range(12):
        fates = [rng.choice(FATES[:2]), *rng.choices(FATES[:-1], k=4), *rng.choices(FATES, k=3)]
        offset = rng.choice([-9, 0, 9])
        batches.append(fated(fates, [offset + rng.random() for _ in fates]))

    for tasks, groups in zip(batches, play_batches(tmp_path, batches, with_agent, from_api), strict=True):
        fates = [task.extra["fate"] for task in tasks]
        episodes = [episode for group in groups for episode in group]
        graded = [episode for episode in episodes if episode.task.extra["fate"] != "ungraded"]
        assert [not group for group in groups] == [fate == "breaks" for fate in fates]

        judged = [fate == "succeeds" for fate in fates if fate in ("succeeds", "fails", "runs out")]
        evaluation, training = held_out_metrics(groups), reward_metrics(episodes)
        assert evaluation["accuracy"] == evaluation["success"] == training["success"] == fmean(judged)
        assert evaluation["dropped"] == fates.count("breaks")
        assert evaluation["reward"] == training["reward"] == fmean(episode.reward for episode in graded)
        assert sum(training[key] for key in training if "/" in key) == pytest.approx(training["reward"])

        for estimator in ("group", "best"):
            alone = iter(advantages_of(graded, estimator))
            expected = [next(alone) if episode in graded else 0 for episode in episodes]
            assert advantages_of(episodes, estimator) == expected

        if with_agent:
            lowest = min(episode.reward for episode in graded if episode.stop is StopReason.DONE)
            assert all(episode.reward < lowest for episode in episodes if episode.stop is not StopReason.DONE)


def test_an_agent_that_mostly_runs_out_is_not_reported_as_perfect(tmp_path):
    batches = [fated(["succeeds"] * solved + ["runs out"] * (10 - solved), [1] * 10) for solved in (6, 2, 1, 0)]
    lines = [held_out_metrics(groups) | {"step": step} for step, groups in enumerate(play_batches(tmp_path, batches))]
    assert [line["accuracy"] for line in lines] == [0.6, 0.2, 0.1, 0]
    assert max(lines, key=eval_rank)["step"] == 0


def test_an_agent_without_a_notion_of_success_is_ranked_by_how_often_it_finishes(tmp_path):
    batches = [fated(["only graded"] * done + ["runs out"] * (4 - done), [-1] * 4) for done in (4, 2, 0)]
    lines = [held_out_metrics(groups) | {"step": step} for step, groups in enumerate(play_batches(tmp_path, batches))]
    assert [line["accuracy"] for line in lines[:2]] == [None, None]
    assert [line["step"] for line in sorted(lines, key=eval_rank)] == [2, 1, 0]


def test_a_group_that_nothing_graded_is_not_reinforced_beside_groups_that_score_below_0(tmp_path):
    [groups] = play_batches(tmp_path, [fated(["ungraded"] * 2 + ["only graded"] * 2, [0, 0, -2, -3])], with_agent=False)
    batch = [groups[0] + groups[1], groups[2] + groups[3]]
    assert estimate_advantages(batch, LossSettings(advantage="best"), solves) == [[[0], [0]], [[1], [0]]]
    assert held_out_metrics(groups[:2])["reward"] is None


def test_a_reply_that_is_cut_off_before_step_sees_it_never_outscores_one_that_step_punished():
    class Strict(Environment):
        async def reset(self, task):
            return Observation(task.messages)

        async def step(self, reply):
            return Step(done=True, rewards={"wrong": -1} if reply.content else {})

    runner = make_runner(env=Strict, max_new_tokens=9)
    [group] = asyncio.run(runner.sample(Script(runner.chat, ["", "7", "§" * 99]), [ask()], 3, "seed"))
    assert sorted((episode.reward, episode.stop) for episode in group) == [(-1.5, "length"), (-1, "done"), (0, "done")]
    assert advantages_of(sorted(group, key=lambda episode: episode.reward), "best") == [0, 0, 1]


def test_running_out_of_turns_never_outscores_finishing_unless_step_has_paid():
    class PaysAtTheEnd(Environment):
        rewards = ("unfinished",)

        async def reset(self, task):
            self.fate = task.extra["fate"]
            self.pay = task.extra["pay"]
            return Observation(task.messages)

        async def step(self, reply):
            rewards = {"r": self.pay} if self.pay else {}
            return Step([{"role": "user", "content": "More."}], self.fate == "ends", rewards)

    def rewards(fates, pays):
        runner = make_runner(env=PaysAtTheEnd, turns=2)
        groups = asyncio.run(runner.sample(Script(runner.chat, ["Hi."] * 9), fated(fates, pays), 1, "seed"))
        return [episode.reward for [episode] in groups]

    assert rewards(["ends", "runs out", "runs out"], [-1, None, 1]) == [-1, -1.5, 1.5]
    assert rewards(["runs out", "runs out"], [None, -1]) == [-0.5, -2.5]  # a game without an end


# The row says how many turns the agent's own loop has, and what it does after them.
OWN_LOOP = """
messages = list(task.messages)
for _ in range(task.extra["turns"]):
    reply = say(llm, messages, tools=TOOLS)
    if reply["content"] == "done":
        return {"reward": -1, "success": True}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "2"} for call in reply.get("tool_calls") or ()]
    messages += [reply, *(results or [user("More.")])]
if isinstance(task.extra["end"], str):
    raise eval(task.extra["end"])
return task.extra["end"]
"""
LAST, DROPPED = (False, -1.5), None
ENDINGS = [
    ("calls", 3, "RuntimeError('Max turns (3) exceeded')", LAST),
    ("text", 3, "RuntimeError('Recursion limit of 25 reached')", LAST),
    ("calls", 1, "RuntimeError('The next request would exceed the request_limit of 1')", LAST),
    ("calls", 3, "RuntimeError('gave up')", LAST),
    ("text", 4, "RuntimeError('gave up')", LAST),
    ("calls", 3, None, LAST),
    ("text", 4, None, LAST),
    ("cut off", 1, None, LAST),
    ("calls", 3, 0, LAST),
    ("cut off", 1, 0, LAST),
    ("calls", 3, 0.25, (None, 0.25)),  # partial credit
    ("text", 4, 0, (None, 0)),  # the last turn may hold the final answer
    ("text", 2, None, (None, 0)),  # ungraded
    ("calls", 1, None, (None, 0)),  # the call may have handed in the answer
    ("calls", 1, "RuntimeError('the tool is broken')", DROPPED),
    ("text", 2, "RuntimeError('the grader is broken')", DROPPED),
    ("calls", 3, "ConnectionError('the database is down')", DROPPED),
    ("calls", 4, "OSError(28, 'No space left on device')", DROPPED),
    ("calls", 3, "NameError('max_turns is not defined')", DROPPED),
]


class Repeating:
    """Says what the prompt names."""

    async def complete(self, request):
        kind = request.messages[0]["content"]
        reply = Reply(calls=(Call("add", {}),)) if kind == "calls" else Reply(kind, text=kind)
        return LlmReply(reply, kind == "cut off", reply.message())


def play_own_loops(folder, batches, body=OWN_LOOP, terms=()):
    runner = make_runner(turns=4)
    specs = {"": dataclasses.replace(runner.env_specs[""], scorer=Scorer(terms, RewardSettings(), [AGENT_TERM]))}

    def task(kind, turns, end):
        return Task(kind, ({"role": "user", "content": kind},), extra={"turns": turns, "end": end})

    async def main():
        async with open_player(AgentSettings(run=write_agent(folder, body)), runner.settings, folder) as agent:
            api = ApiRunner(specs, Repeating(), runner.settings, 4, agent)
            return [await api.sample([task(*row) for row in rows], 1, "seed", greedy=True) for rows in batches]

    return asyncio.run(main())


def test_an_agents_own_limit_is_a_failure_of_the_models_and_a_crash_is_none(tmp_path):
    batches = play_own_loops(tmp_path, [[("done", 1, None), ending[:3]] for ending in ENDINGS])
    for ending, [_, group] in zip(ENDINGS, batches, strict=True):
        assert (*ending[:3], (group[0].success, group[0].reward) if group else DROPPED) == ending


def test_accuracy_counts_the_episodes_in_which_an_agent_returns_nothing_at_its_limit(tmp_path):
    batches = [[("done", 1, None)] * solved + [("calls", 3, None)] * (10 - solved) for solved in (6, 2, 0)]
    assert [held_out_metrics(groups)["accuracy"] for groups in play_own_loops(tmp_path, batches)] == [0.6, 0.2, 0]


def test_an_agent_that_never_returns_anything_is_graded_by_the_other_terms(tmp_path):
    [groups] = play_own_loops(tmp_path, [[("calls", 3, None), ("text", 4, None)]], terms=[lambda episode: 2])
    assert [episode.reward for [episode] in groups] == [2, 2]


def test_an_error_that_names_no_limit_gets_a_second_try(tmp_path):
    once = f"""if not os.path.exists("{tmp_path}/failed"):
    open("{tmp_path}/failed", "w")
    raise RuntimeError("flaky")
if isinstance("""
    [[[episode]]] = play_own_loops(tmp_path, [[("calls", 3, 7)]], OWN_LOOP.replace("if isinstance(", once))
    assert episode.reward == 7


def test_without_any_grade_a_success_outscores_a_failure():
    runner = make_runner(reward=RewardSettings(terms=[lambda episode: None]))
    assert [play(runner, [text], ask(answers=("42",))).reward for text in ("42", "7")] == [1, 0]


SOMETIMES = (
    "def sometimes(episode):\n    return None if episode.turns[0].output_ids[0] % 2 else -2 - len(episode.task.id)\n"
)


@pytest.mark.parametrize("loss", ["grpo", "ppo"])
def test_a_run_learns_nothing_from_ungraded_episodes(cli, tiny, tmp_path, loss):
    (tmp_path / "mine.py").write_text(SOMETIMES)
    flags = [*toy_flags(tmp_path, tiny(), steps=1), "--env=tools", "--tool.builtin=false", "--group=8"]
    status, _, err = cli(*flags, f"--reward.functions={tmp_path}/mine.py:sometimes", f"--loss.name={loss}")
    assert status == 0, err

    [line] = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if line["phase"] == "train"]
    assert (line["reward"], line["reward/sometimes"], line["episodes"]) == (-3.5, -3, 16)
    stored = list(read_stored(tmp_path / "run/episodes/train-000001.jsonl"))
    ungraded = [each.advantages for each in stored if not each.episode.graded]
    assert 0 < len(stored) - len(ungraded) < 16
    assert ungraded == [[0]] * len(ungraded)


@pytest.mark.parametrize("with_agent", [False, True])
def test_a_run_in_which_nothing_can_be_graded_stops_with_the_cause(cli, terse, tmp_path, with_agent):
    data = write_rows(tmp_path / "open.jsonl", [{"prompt": f"Say {number}"} for number in range(40)])
    flags = [f"--model={terse}", f"--data={data}", f"--out={tmp_path}/run", "--steps=500", "--eval.every=0"]
    flags += ["--tool.builtin=false", "--rollout.max_new_tokens=4", "--batch=32", "--group=2"]
    if with_agent:
        flags.append(f"--agent.run={write_agent(tmp_path, 'say(llm, task.messages)')}")

    status, _, err = cli("train", *flags)
    assert status == 1
    assert "nothing has graded any episode of the first 32 tasks" in err
