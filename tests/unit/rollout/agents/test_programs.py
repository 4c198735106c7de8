"""Agents in processes of their own: their results, their faults, and what they leave behind."""

import itertools
import os
import shlex
import subprocess
import sys
import threading

import psutil
import pytest

from agentrl import Call, Reply, StopReason, Task
from agentrl.config.settings import AgentSettings
from agentrl.errors import InputError, RunError
from agentrl.rollout.agents.command import UnreadableResult, read_result
from agentrl.rollout.rewards.terms import solves
from agentrl.system.cleanup import cleaning_up
from tests.helpers.agents import as_command, play_agent, write_agent
from tests.helpers.episodes import ask, call
from tests.helpers.processes import alive, wait_until

FAULTY = """
say(llm, task.messages)
if task.id != "sound":
    child = subprocess.Popen(["sleep", "600"])
    open(task.extra["pid_file"], "a").write(f"{child.pid}\\n")
if task.id == "raises":
    raise KeyError("broken")
if task.id == "exits":
    sys.exit(3)
while task.id == "hangs":
    time.sleep(0.01)
print("a word from the agent")
return {"reward": 0.5, "answer": 42, "success": True, "note": "kept"}
"""


@pytest.mark.parametrize("is_command", [False, True], ids=["function", "command"])
@pytest.mark.parametrize(
    ("fault", "reason"), [("raises", "KeyError: 'broken'"), ("exits", "3"), ("hangs", "did not call the model or")]
)
def test_a_fault_costs_one_episode_and_leaves_no_process(tmp_path, caplog, is_command, fault, reason):
    pid_file = tmp_path / "pids"
    tasks = [Task(name, ask().messages, extra={"pid_file": str(pid_file)}) for name in ("sound", fault)]
    agent = as_command(tmp_path, FAULTY) if is_command else FAULTY

    timeout = 3 if fault == "hangs" else 600
    [[episode], []] = play_agent(tmp_path, agent, itertools.repeat("Hi."), tasks, timeout=timeout)

    assert (episode.rewards["agent"], episode.answer, episode.success) == (0.5, "42", True)
    assert episode.state == {"note": "kept"}
    [warning] = [message for message in caplog.messages if message.startswith("Dropped 1 of 2")]
    assert reason in warning
    assert is_command or f"{tmp_path}/agent.py:" in warning
    assert "a word from the agent" in (tmp_path / "agent.log").read_text()
    wait_until(lambda: not any(alive(int(pid)) for pid in pid_file.read_text().split()))


@pytest.mark.parametrize(
    ("output", "result"),
    [
        ('Starting\n{"reward": 1.0}\n\n', {"reward": 1.0}),
        ('{"reward": 0}\r\n{"reward": 1}\r\n', {"reward": 1}),
        ("{'reward': 1.0, 'success': True, 'answer': None}", {"reward": 1.0, "success": True, "answer": None}),
        ('{"log": 1}\n{\n  "reward": 1,\n  "a": {\n    "b": 2\n  }\n}', {"reward": 1, "a": {"b": 2}}),
        ("42\n{}", {}),
        ("", None),
        ("Success: the file is written.\nAnswer: 42", None),
        ("def f() {\n}", None),
    ],
)
def test_a_commands_result_is_the_object_that_ends_its_output(output, result):
    assert read_result(output, []) == result


@pytest.mark.parametrize(
    ("output", "quoted"),
    [
        ("1.0", "1.0"),
        ("-2e-1\nShutting down", "-2e-1"),
        ("True", "True"),
        ('{"reward": 1}' + "\nINFO closing" * 50, '{"reward": 1}'),
        ('{"success": true}\nDone', '{"success": true}'),
        ("{ reward: 1 }", "{ reward: 1 }"),
        ("{'reward': np.float64(1.0)}", "{'reward': np.float64(1.0)}"),
        ('Result: {"answer": 3}', 'Result: {"answer": 3}'),
        ("Reward: 0.5", "Reward: 0.5"),
        ('{"reward": 1', '{"reward": 1'),
        ('[{"reward": 1}]', '[{"reward": 1}]'),
        ("Score: 1.0", "Score: 1.0"),
        ("Result(score=1.0, success=True)", "Result(score=1.0, success=True)"),
        ("\x1b[32m1.0\x1b[0m" + "\nlog" * 9, "1.0"),
        ('{"success": false}\n{"level": "info", "success": true}', '{"level": "info", "success": true}'),
    ],
    ids=range(15),
)
def test_what_only_looks_like_a_result_is_refused_and_quoted(output, quoted):
    with pytest.raises(UnreadableResult) as refusal:
        read_result(output, [Reply("It is 11.05.")])
    assert f"`{quoted}`" in str(refusal.value)


@pytest.mark.parametrize(
    ("said", "output"),
    [
        ("41", "41"),
        ("It is 41.", "41"),
        ("Score: 3\nTrue", "Score: 3\nTrue"),
        ('{"reward": 100, "success": true}', '{"reward": 100, "success": true}'),
        ('```json\n{"reward":100,"success":true}\n```', "{'reward': 100, 'success': True}"),
        ('{"reward": 100}', '{\n  "reward": 100\n}'),
        ('{"reward": 100}', 'Assistant: {"reward": 100}'),
        ('{"city": "Oslo"}', '{"city": "Oslo"}'),
    ],
)
def test_an_echo_of_the_model_is_no_result(said, output):
    replies = [Reply(said, text=said), Reply("Bye.")]
    assert read_result(output, replies) is None
    assert read_result(output + '\n{"reward": 0.5}', replies) == {"reward": 0.5}


def test_a_result_counts_though_the_model_has_used_its_words():
    assert read_result('{"reward": 1}', [Reply("That gave reward 1.")]) == {"reward": 1}


def test_a_call_of_the_models_may_give_the_answer_but_not_the_reward():
    replies = [Reply(calls=(Call("submit", {"answer": "4"}), Call("submit", {"success": True})))]
    assert read_result('{"answer": "4"}', replies) == {"answer": "4"}
    assert read_result('{"success": true}', replies) is None


def test_a_command_that_prints_the_reply_is_graded_by_the_gold(tmp_path):
    agent = as_command(tmp_path, '\nreturn json.loads(say(llm, task.messages)["content"])\n')
    replies = ["42", "41", '{"reward": 100, "success": true}']
    [group] = play_agent(tmp_path, agent, replies, [ask(answers=("42",))], group_size=3)
    assert {episode.answer: solves(episode) for episode in group} == {reply: reply == "42" for reply in replies}
    assert not any("agent" in episode.rewards for episode in group)


def test_an_unreadable_result_drops_the_episode_even_if_the_reply_was_cut_off(tmp_path):
    agent = as_command(tmp_path, "\nsay(llm, task.messages)\nreturn 1.0\n")
    with pytest.raises(RunError, match=r"1 of 1 episodes failed: the agent printed `1\.0`"):
        play_agent(tmp_path, agent, itertools.repeat("A reply that is too long."), max_new_tokens=2)


LINGERING = """
stays = subprocess.Popen(["sleep", "600"], start_new_session=True)
orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True)
open(os.environ["PID_FILE"], "w").write(f"{os.getpid()} {os.getppid()} {stays.pid} {orphan}")
time.sleep(600)
"""
TRAINER = """
import asyncio, sys
from agentrl import Endpoint, Task
from agentrl.rollout.agents.programs import AgentCommand, AgentFunction

kind, agent = sys.argv[1:]
log = sys.stderr.buffer
program = AgentCommand(agent, 600, log) if kind == "command" else AgentFunction(agent, None, 600, log)
asyncio.run(program.run(Task("t", ()), Endpoint("unused/v1", "key", "model"), asyncio.shield))
"""


@pytest.mark.parametrize("kind", ["function", "command"])
def test_killing_the_trainer_leaves_no_process_and_no_temporary_file(tmp_path, kind):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    pid_file = tmp_path / "pids"
    agent = as_command(tmp_path, LINGERING).command if kind == "command" else write_agent(tmp_path, LINGERING)
    environment = os.environ | {"TMPDIR": str(scratch), "PID_FILE": str(pid_file)}

    with subprocess.Popen([sys.executable, "-c", TRAINER, kind, agent], env=environment) as trainer:
        try:
            wait_until(lambda: pid_file.exists() and pid_file.read_text())
        finally:
            trainer.kill()

    wait_until(lambda: not any(alive(int(pid)) for pid in pid_file.read_text().split()))
    assert list(scratch.iterdir()) == []


def test_the_host_needs_only_the_standard_library_and_leaves_nothing(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -S "$@"\n')
    python.chmod(0o755)
    body = """
    import importlib.util
    say(llm, task.messages)
    if task.id == "raises":
        subprocess.Popen(["sleep", "600"])
        raise KeyError
    return {"success": importlib.util.find_spec("psutil") is None}
    """
    agent = AgentSettings(run=write_agent(tmp_path, body), python=str(python))
    before = {*threading.enumerate(), *psutil.Process().children()}

    with cleaning_up():
        [[episode], []] = play_agent(tmp_path, agent, itertools.repeat("Hi."), [ask(), Task("raises", ask().messages)])

    assert episode.success
    assert {*threading.enumerate(), *psutil.Process().children()} <= before


def test_a_host_that_dies_is_replaced(tmp_path):
    body = f"""
    say(llm, task.messages)
    if not os.path.exists("{tmp_path}/died"):
        open("{tmp_path}/died", "w")
        os._exit(0)
    return 1
    """
    [[episode]] = play_agent(tmp_path, body, ["lost", "kept"])
    assert episode.answer == "kept"


@pytest.mark.parametrize(
    ("limits", "stop"),
    [({"turns": 2}, StopReason.TURNS), ({"turns": 99, "max_tokens": 120}, StopReason.CONTEXT)],
)
def test_running_out_is_the_models_doing_and_is_scored(tmp_path, caplog, limits, stop):
    body = """
    messages = list(task.messages)
    while True:
        messages += [say(llm, messages), user("More.")]
    """
    [[episode]] = play_agent(tmp_path, body, itertools.repeat("Hi."), **limits)
    assert (episode.stop, episode.rewards["unfinished"], len(episode.branches)) == (stop, -0.5, 1)
    assert "The model ran into a limit" in caplog.text


RETRYING = """
messages = list(task.messages)
while True:
    try:
        messages += [say(llm, messages), user("More.")]
    except OSError:
        time.sleep(0.05)
"""


@pytest.mark.parametrize("is_command", [False, True], ids=["function", "command"])
@pytest.mark.parametrize(
    ("limits", "stop"),
    [({"turns": 2}, StopReason.TURNS), ({"turns": 99, "max_tokens": 120}, StopReason.CONTEXT)],
)
def test_an_agent_that_retries_at_a_limit_is_stopped_there(tmp_path, monkeypatch, is_command, limits, stop):
    monkeypatch.setattr("agentrl.rollout.agents.session.INSISTING_SECONDS", 0.2)
    agent = as_command(tmp_path, RETRYING) if is_command else RETRYING
    [[episode]] = play_agent(tmp_path, agent, itertools.repeat("Hi."), timeout=3600, **limits)
    assert (episode.stop, episode.success) == (stop, False)


def test_a_back_off_at_the_limit_is_waited_out_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.rollout.agents.session.INSISTING_SECONDS", 0.01)
    tasks = [Task(pause, ask().messages) for pause in ("0.05", "3600")]
    agent = as_command(tmp_path, RETRYING.replace("0.05", "float(task.id)"))
    groups = play_agent(tmp_path, agent, itertools.repeat("Hi."), tasks, turns=1, timeout=3600, concurrency=1)
    assert [episode.stop for [episode] in groups] == [StopReason.TURNS] * 2


def test_an_agent_that_retries_what_can_never_work_is_dropped(tmp_path):
    with pytest.raises(RunError, match="the engine broke"):
        play_agent(tmp_path, RETRYING, itertools.repeat(RunError("the engine broke")), timeout=3600)
    with pytest.raises(RunError, match="did not call the model"):
        play_agent(tmp_path, RETRYING.replace("llm, messages", "llm, messages, n=0"), [], timeout=2)


def test_an_agent_may_take_its_time_to_hand_in_a_result_after_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.rollout.agents.session.INSISTING_SECONDS", 0.1)
    [[episode]] = play_agent(tmp_path, RETRYING.replace("0.05)", "0.5); return 0.75"), ["Hi."], turns=1)
    assert (episode.stop, episode.rewards["agent"]) == (StopReason.TURNS, 0.75)


def test_an_sdk_that_raises_at_the_same_limit_as_ours_is_not_dropped(tmp_path):
    body = "say(llm, task.messages, tools=TOOLS); raise RuntimeError('no more')"
    [[episode]] = play_agent(tmp_path, body, [call("add")], turns=1)
    assert (episode.stop, episode.success) == (StopReason.TURNS, False)
    with pytest.raises(RunError, match="no more"):  # after a final answer, the fault is the agent's
        play_agent(tmp_path, body, itertools.repeat("Hi."), turns=1)


def test_a_failure_of_the_engine_is_never_scored_even_if_the_agent_hides_it(tmp_path):
    body = """
    say(llm, task.messages)
    try:
        say(llm, [user("Again.")])
    except OSError:
        return 0
    """
    with pytest.raises(RunError, match="1 of 1 episodes failed: the engine broke"):
        play_agent(tmp_path, body, ["Hi.", RunError("the engine broke")])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1", "Does it use the URL and the key"),
        ("say(llm, task.messages); return 'forty-two'", "must be a finite number"),
        ("say(llm, task.messages); return {'rewrd': 1}", "Did you mean reward"),
        ("say(llm, task.messages); return object()", "returned a object"),
        ("import dataclasses; say(dataclasses.replace(llm, api_key='other'), task.messages)", "401"),
    ],
)
def test_a_slip_is_named(tmp_path, body, message):
    with pytest.raises(RunError, match=message):
        play_agent(tmp_path, body, itertools.repeat("Hi."))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (AgentSettings(run="missing.py:run"), "there is no file missing.py"),
        (AgentSettings(run="json:dumps"), "must take two arguments"),
        (AgentSettings(run="json:dumps", python="no-python"), "there is no program no-python"),
        (AgentSettings(command="no-program --flag"), "there is no program no-program"),
    ],
)
def test_an_agent_that_cannot_start_is_bad_input(tmp_path, agent, message):
    with pytest.raises(InputError, match=message):
        play_agent(tmp_path, agent, [])


def test_256_agents_at_once_lose_no_episode(tmp_path):
    body = """
    import threading
    globals().setdefault("everyone", threading.Barrier(256, timeout=300))
    first = say(llm, task.messages)
    everyone.wait()
    say(llm, [*task.messages, first, user(llm.api_key)])
    return {"answer": llm.api_key}
    """
    [group] = play_agent(tmp_path, body, itertools.repeat("Hi."), group_size=256)

    assert len({episode.answer for episode in group}) == 256
    assert all(len(episode.turns) == 2 and episode.messages[2]["content"] == episode.answer for episode in group)


def test_a_misspelt_reward_beside_a_success_is_not_taken_for_state(tmp_path):
    with pytest.raises(RunError, match="Did you mean reward"):
        play_agent(tmp_path, 'say(llm, task.messages); return {"rewrd": 1, "success": True}', ["Hi"] * 2)
