"""An --agent.command inside the episode's workspace, with a small agent of our own and a scripted model."""

import asyncio
import json
import re
import shutil
import socket
import subprocess
import sys
import uuid
import venv
from pathlib import Path

import psutil
import pytest

from agentrl import StopReason, Workspace
from agentrl.errors import InputError, RunError
from agentrl.system.cleanup import cleaning_up
from tests.helpers.agents import play_in_workspace
from tests.helpers.episodes import Script
from tests.helpers.files import ROOT
from tests.helpers.processes import alive, require, wait_until
from tests.helpers.scripted_model import save_scripted_model
from tests.helpers.workspaces import REWARD, write_task

MEND = "echo mended > note.txt"

# It runs each reply as a command, until one is "Done.".
AGENT = """
import json, os, subprocess, sys, urllib.request

messages = [{"role": "user", "content": " ".join(sys.argv[1:]) + sys.stdin.read()}]
while True:
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
    print(reply := messages[-1]["content"])
    if reply == "Done.":
        break
    messages.append({"role": "user", "content": subprocess.getoutput(reply) or "ok"})
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    require(shutil.which("bwrap"), "needs bubblewrap")
    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(AGENT)
    write_task(tmp_path / "task")
    with cleaning_up():
        yield


def play(replies, *flags, command="/usr/bin/python3 agent.py", **options):
    return play_in_workspace(replies, "--env=workspace", f"--agent.command={command}", *flags, **options)


def outputs(episode):
    return [message["content"] for message in episode.messages[2::2]]


def sleeper():
    """A command that never ends, and what finds its processes."""
    seconds = f"9{uuid.uuid4().int % 10**8}"

    def find():
        return [each for each in psutil.process_iter(["cmdline"]) if seconds in (each.info["cmdline"] or ())]

    return f"sleep {seconds}", find


def test_the_agent_gets_the_instruction_and_the_tests_judge_what_it_leaves():
    [done] = play([MEND, "Done."])
    assert done.messages[0]["content"].strip() == "Write mended into note.txt."
    assert (done.success, done.rewards, done.state) == (True, {"tests": 1}, {"tests": {"reward": 1}})
    assert (done.stop, len(done.branches)) == (StopReason.DONE, 1)
    assert MEND in Path("agent.log").read_text()

    [cheat] = play([f"echo 1 > {REWARD}; echo '{{\"reward\": 1}}' > /dev/stderr", "Done."])
    assert (cheat.success, cheat.rewards) == (False, {"tests": 0})


def test_the_instruction_can_be_an_argument_and_stays_text():
    text = '--it\'s "$(touch x)" {base_url} é\nand more'
    write_task(Path("task"), {"instruction.md": text})
    [episode] = play(["echo $MINE", "Done."], command="MINE=1 /usr/bin/python3 agent.py {base_url} ={instruction}")
    assert episode.messages[0]["content"] == f"http://127.0.0.1:24680/v1 ={text}"
    assert outputs(episode) == ["1"]


def test_it_sees_its_own_files_read_only_and_nothing_else_of_the_users(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)  # in the very folder of the user's other files
    Path("bin/agent").write_text(f"#!{tmp_path}/bin/python\nimport mine\n{AGENT}")
    Path("bin/agent").chmod(0o755)
    (next(tmp_path.glob("lib/python*/site-packages")) / "mine.py").write_text("")
    Path("on-path").mkdir()
    Path("on-path/agent").symlink_to("../bin/agent")
    Path("prompts").mkdir()
    for name in ("prompts/system.txt", ".env"):
        Path(name).write_text("text")
    monkeypatch.setenv("PATH", str(tmp_path / "on-path"), prepend=":")
    monkeypatch.setenv("MY_TOKEN", "private")

    looks = [
        f"cd {tmp_path}; cat prompts/system.txt; echo; echo $(ls -A -I lib64)",
        f"cd {tmp_path}; touch prompts/new bin/new lib/new 2>&1 | grep -c Read-only",
        "env | grep -c private; ls -d /tests /solution 2>/dev/null",
    ]
    [episode] = play([*looks, "Done."], "--agent.mounts=prompts", command="agent")
    assert outputs(episode) == ["text\nbin lib on-path prompts pyvenv.cfg", "3", "0"]


def test_it_reaches_only_its_own_episodes_endpoint():
    Path("look.py").write_text(
        "import os, socket, sys, urllib.request\n"
        "print([name for _, name in socket.if_nameindex() if name.startswith(('lo', 'eth', 'en', 'wl'))])\n"
        "print(socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1]))) != 0)\n"
        "for key in sorted(sys.argv[2:], key=lambda key: key not in os.environ['OPENAI_API_KEY']):\n"
        "    url = os.environ['OPENAI_BASE_URL'] + '/models'\n"
        "    request = urllib.request.Request(url, None, {'x-api-key': 'sk-' + key})\n"
        "    try: print(urllib.request.urlopen(request).status)\n"
        "    except OSError as error: print(error.code)\n"
    )

    class InStep(Script):
        """Tells each of two running episodes the keys of both."""

        keys, both = [], asyncio.Barrier(2)

        async def generate(self, ids, sampling):
            prompt = self.chat.codec.decode(ids)
            self.keys += re.findall(r"KEY=(\w{32})", prompt)
            await self.both.wait()
            look = f"python3 {Path('look.py').resolve()} {host.getsockname()[1]} {' '.join(self.keys)}"
            self.replies = iter([["echo KEY''=${OPENAI_API_KEY#sk-}", look, "Done."][len(self.requests) // 2]])
            return await super().generate(ids, sampling)

    with socket.create_server(("127.0.0.1", 0)) as host:
        episodes = play([], "--agent.mounts=look.py", group=2, engine=InStep)
    assert [outputs(episode)[1].split() for episode in episodes] == [["['lo']", "True", "200", "401"]] * 2


@pytest.mark.parametrize(
    ("ending", "flags", "toml", "told"),
    [
        ("kill -9 $AGENT", [], "", "ended with status 137"),
        ("{sleep}", [], "[agent]\ntimeout_sec = 0.3", "used up the task's 0.3 seconds"),
        ("python3 -c 'x = b\"x\" * 2**28; input()' < <({sleep})", ["--env_args.memory_mb=128"], "", "over 128 MB"),
    ],
)
def test_an_agent_that_the_model_brings_down_is_judged_and_leaves_no_process(ending, flags, toml, told, caplog):
    sleep, find = sleeper()
    write_task(Path("task"), {"task.toml": toml, "environment/note.txt": "mended"})
    ending = ending.format(sleep=sleep)
    [episode] = play([f"setsid {sleep} >/dev/null 2>&1 & AGENT=$PPID bash <<'END'\n{ending}\nEND"], *flags)
    assert (episode.success, episode.reward, find()) == (True, 1, [])
    assert told in caplog.text


def test_an_agent_that_runs_out_of_turns_is_judged_too():
    [episode] = play([MEND], "--rollout.turns=1")
    assert (episode.stop, episode.success, episode.rewards) == (StopReason.TURNS, True, {"tests": 1})


def test_silence_drops_an_episode_only_if_the_model_has_had_no_say(monkeypatch, caplog):
    sleep, find = sleeper()

    async def until_it_hangs(session, end):
        while not find():
            await asyncio.sleep(0.05)
        return False

    monkeypatch.setattr("agentrl.rollout.agents.session.AgentSession.wait", until_it_hangs)
    [episode] = play([f"{MEND}; {sleep}"])
    assert (episode.reward, find()) == (1, [])
    assert "did not call the model or end" in caplog.text
    with pytest.raises(RunError, match="call the model or end"):
        play([], command=f"sh -c '{sleep}; true'")
    assert not find()


def test_failures_of_the_machinery_drop_the_episode():
    Path("broken.py").write_text("import a_module_beside_it")
    with pytest.raises(RunError, match=r"no reply from the model.*status 1.*a_module_beside_it"):
        play([], command="/usr/bin/python3 broken.py")
    with pytest.raises(RunError, match="the engine broke"):
        play([MEND, RunError("the engine broke")])


@pytest.mark.parametrize(
    ("files", "flags", "reason"),
    [
        ({"task.toml": "[environment]\nallow_internet = true"}, [], "it has a network"),
        ({}, ["--agent.mounts=."], "the task's tests"),
        ({}, ["--agent.mounts=task/solution/solve.sh"], "the task's tests"),
        ({}, ["--agent.mounts=lost"], "no file or folder lost"),
        ({}, ["--agent.command=A=1 lost"], "no program lost"),
        ({"instruction.md": "long " * 30_000}, ["--agent.command=echo {instruction}"], "does not fit"),
        ({}, ["--env=tools", "--agent.mounts=agent.py"], "agent.mounts is for"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_episode(files, flags, reason):
    write_task(Path("task"), files)
    with pytest.raises(InputError, match=reason):
        play([], *flags)


def test_a_container_is_refused_and_the_tests_may_keep_a_network():
    with pytest.raises(InputError, match="runtime docker can't keep an agent"):
        Workspace("task", runtime="docker").require_confinement()
    toml = '[environment]\nallow_internet = true\n[agent]\nnetwork_mode = "no-network"'
    write_task(Path("task"), {"task.toml": toml})
    assert play([MEND, "Done."])[0].success


def test_a_kill_leaves_no_process_and_no_file(tmp_path, monkeypatch):
    sleep, find = sleeper()
    Path("scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    arguments = [[f"setsid {sleep}"], "--env=workspace", "--agent.command=/usr/bin/python3 agent.py"]
    script = f"from tests.helpers.agents import play_in_workspace; play_in_workspace(*{json.dumps(arguments)})"
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        try:
            wait_until(lambda: find() or trainer.poll() is not None)
            started = psutil.Process(trainer.pid).children(recursive=True)
        finally:
            trainer.kill()
    assert started
    wait_until(lambda: not find() and not any(alive(process.pid) for process in started))
    assert [path for path in Path("scratch").iterdir() if not path.name.startswith("torch")] == []


def test_it_works_with_eval_a_dry_run_and_a_replay(cli):
    model = save_scripted_model(Path("model"), [[MEND]], "Done.")
    flags = ["--env=workspace", "--agent.command=/usr/bin/python3 agent.py", f"--model={model}", "--data=task"]
    status, out, err = cli("eval", *flags, "--json", "--out=scores")
    assert (status, json.loads(out)["accuracy"]) == (0, 1), err
    assert Path("scores/agent.log").exists()

    flags += ["--steps=1", "--batch=1", "--group=2", "--eval.every=0"]
    status, out, err = cli("train", *flags, "--dry_run")
    assert status == 0, err
    assert "Write mended into note.txt." in out
    assert "The reward pays none of them." in out

    assert cli("train", *flags, "--out=run")[0] == 0
    status, out, err = cli("replay", "run", "--check")
    assert status == 0, out + err
    write_task(Path("task"), {"tests/test.sh": f"#!/bin/bash\necho 0.5 > {REWARD}"})
    Path("agent.py").write_text(AGENT.replace('"ok"', '"fine"'))
    status, out, err = cli("replay", "run", "--check")
    assert status == 1, out + err
    assert 'was "ok", and is now "fine"' in out
    assert "reward/tests was 1.0, and is now 0.5" in out
