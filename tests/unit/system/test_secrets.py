"""No key of agentrl's reaches a tool or an agent, and no secret reaches an episode or a log."""

import io
import itertools
import json
import logging
import os
import random
import string
import subprocess
from urllib.parse import quote

import pytest

import agentrl
from agentrl import Call, Environment, Observation, Step, Tool, run_calls
from agentrl.errors import RunError
from agentrl.system.secrets import OWN_KEYS, child_environment, copy_redacted, guarding, redacted
from tests.helpers.agents import as_command, play_agent
from tests.helpers.chat_api import chat_api
from tests.helpers.episodes import make_runner, play
from tests.helpers.files import contents
from tests.helpers.library import toy_keywords
from tests.helpers.tooling import call_tool, open_plugin, write_unruly_plugin

JUDGE = "THE_JUDGES"  # a name that does not look secret
OURS = [JUDGE, *sorted(OWN_KEYS)]
USERS = ["SEARCH_KEY", "PGPASSWORD", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"]
CORE_CHARS = 10


@pytest.fixture
def secrets(monkeypatch):
    """A run's secrets by name. Each starts with letters that no escaping changes, by which a leak is found."""
    rng = random.Random(0)
    values = {}
    for name in OURS + USERS:
        core = "".join(rng.choices(string.ascii_letters, k=CORE_CHARS))
        values[name] = core + "".join(rng.choices('ab-_/+="\\é', k=rng.randint(0, 30)))
        monkeypatch.setenv(name, values[name])
    with guarding([JUDGE]):
        yield values


def leaked(secrets, *texts):
    return [name for name, value in secrets.items() if any(value[:CORE_CHARS] in text for text in texts)]


def random_text(rng, secrets):
    """A text with secrets in it, and what it should become."""
    text = expected = ""
    for _ in range(rng.randint(1, 4)):
        name = rng.choice(list(secrets))
        spell = rng.choice([str, json.dumps, lambda value: quote(value, safe="")])
        filler = "".join(rng.choices(" \n.,:0é$", k=rng.randint(0, 9)))
        text += spell(secrets[name]) + filler
        expected += (f'"${name}"' if spell is json.dumps else f"${name}") + filler
    return text, expected


def test_each_secret_and_nothing_else_is_replaced_at_any_depth(secrets):
    rng = random.Random(1)
    for _ in range(200):
        value, expected = random_text(rng, secrets)
        for _ in range(rng.randint(0, 4)):
            wrap = rng.choice([lambda x: [1, x], lambda x: (x, None), lambda x: {"a": x}, lambda x: {"b": [x], 2: "c"}])
            value, expected = wrap(value), wrap(expected)
        assert redacted(value) == expected == redacted(expected)


def test_a_stream_is_redacted_wherever_it_is_cut(secrets):
    rng = random.Random(2)

    class Trickle(io.BytesIO):
        def read1(self):
            return self.read(rng.randint(1, 12))

    for _ in range(50):
        text, expected = random_text(rng, secrets)
        unfinished = secrets[JUDGE][:3]
        copy = io.BytesIO()
        copy_redacted(Trickle((text + unfinished).encode()), copy)
        assert copy.getvalue().decode() == expected + unfinished


def test_ordinary_variables_stay_text(monkeypatch):
    ordinary = {"MAX_TOKENS": "100000", "KEYBOARD": "english", "SSH_KEY_PATH": "/a/b/c/d", "VLLM_API_KEY": "EMPTY"}
    ordinary |= {"SORT_KEY": "created_at", "POSTGRES_PASSWORD": "postgres", "TOKEN_BUDGET": "100000"}
    ordinary |= {"MONKEY_FOOD": "banana123", "EOS_TOKEN": "<|im_end|>", "PARTITION_KEY": "customerId"}
    ordinary |= {"CACHE_KEY": "2024-01-31", "PWD": "/tmp/a1b2c3", "ROW_KEYS": "address_line_1,name"}
    ordinary |= {"DATABASE_URL": "postgres://postgres:postgres@db/app", "COMPASS": "n0rthw3st"}
    for name, value in ordinary.items():
        monkeypatch.setenv(name, value)
    assert redacted(ordinary) == ordinary


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("DB_PASS", "{}", "dbpass123"),
        ("MYSQL_PWD", "{}", "hunter22"),
        ("SMTP_PASSWD", "{}", "p4ssw0rd!"),
        ("GITHUB_PAT", "{}", "ghp_0123456789abc"),
        ("GPG_PASSPHRASE", "{}", "correct-horse-battery-staple"),
        ("OPENAI_API_KEYS", "sk-first-0123,{}", "sk-second-4567"),
        ("DATABASE_URL", "postgres://me:{}@127.0.0.1/app", "urlpw123"),
        ("REDIS_URL", "redis://:a%2Fb123c@127.0.0.1", "a/b123c"),
        ("HF_TOKEN", "{}", "banana"),
        ("MAIL_PASSWORD", "{}", "qwzjxkvbnmplrtsd"),
    ],
    ids=range(10),  # pytest puts a test's id in a variable
)
def test_a_secret_is_known_by_its_name_and_its_looks(monkeypatch, name, value, secret):
    monkeypatch.setenv(name, value.format(secret))
    assert redacted(f"It is {secret}.") == f"It is ${name}."


def test_a_shell_that_this_process_starts_inherits_no_key_of_ours_during_a_run(monkeypatch):
    def inherited():
        return subprocess.check_output(f"echo ${JUDGE} $HF_TOKEN $SEARCH_KEY", shell=True, text=True).split()

    for name, value in {JUDGE: "judge", "HF_TOKEN": "hub", "SEARCH_KEY": "search"}.items():
        monkeypatch.setenv(name, value)
    with guarding([JUDGE]):
        with guarding([]):
            pass
        assert inherited() == ["search"]
        assert (os.environ[JUDGE], os.environ["HF_TOKEN"]) == ("judge", "hub")  # for the user's own clients
    assert inherited() == ["judge", "hub", "search"]


def test_a_runs_keys_are_guarded_until_its_own_block_ends(monkeypatch):
    monkeypatch.setenv(JUDGE, "abcdefgh")
    factory = logging.getLogRecordFactory()
    first, second = guarding([JUDGE]), guarding([JUDGE])
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert JUDGE not in child_environment()
    second.__exit__(None, None, None)
    assert (JUDGE in child_environment(), logging.getLogRecordFactory()) == (True, factory)


def test_a_tool_gets_none_of_our_keys_but_keeps_the_users(tmp_path, secrets):
    plugin = write_unruly_plugin(tmp_path, "import os\ndef unruly():\n    return list(os.environ)")
    with open_plugin(plugin) as tools:
        assert set(call_tool(tools, "unruly")) & set(secrets) == set(USERS)


def test_an_mcp_server_gets_the_key_that_is_named_for_it(tmp_path, secrets):
    script = f"env | cut -d= -f1 | tr '\\n' ' ' > {tmp_path}/names; printf %s \"$GIVEN\" > {tmp_path}/given"
    server = {"command": "sh", "args": ["-c", script], "env": {"GIVEN": "${HF_TOKEN}"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"notes": server}}))

    with pytest.raises(ValueError, match="cannot use the MCP server"), open_plugin(tmp_path / "mcp.json"):
        pass

    assert (tmp_path / "given").read_text() == secrets["HF_TOKEN"]
    assert not set((tmp_path / "names").read_text().split()) & set(OURS)


@pytest.mark.parametrize("limit", [12, 40, 10_000])
def test_what_an_environment_returns_is_neither_stored_nor_trained_on(secrets, limit):
    everything = " ".join(secrets.values())

    class Leaky(Environment):
        def reset(self, task):
            self.state = {}
            tool = Tool("f", secrets["HF_TOKEN"], {}, None)
            return Observation([{"role": "user", "content": everything}], [tool], self.state)

        def step(self, reply):
            self.state[secrets[JUDGE]] = [everything]
            return Step([{"role": "tool", "name": "f", "content": json.dumps(list(secrets.values()))}])

    runner = make_runner(env=Leaky, turns=2, observation_chars=limit)
    episode = play(runner, ["One.", "Two."])

    trained_on = runner.chat.codec.decode(episode.ids)
    assert leaked(secrets, repr(episode), trained_on) == []
    assert f"${JUDGE}" in trained_on


def test_an_error_shows_no_secret_in_the_log_or_in_the_runs_own_error(secrets, caplog):
    class Failing(Environment):
        def reset(self, task):
            raise ValueError(f"bad key {os.environ[JUDGE]}")

        step = reset

    with pytest.raises(RunError, match=rf"bad key \${JUDGE}"), guarding([]):
        play(make_runner(env=Failing), [])
    assert f"bad key ${JUDGE}" in caplog.text
    assert leaked(secrets, caplog.text) == []


# It finds the keys that it was not given in a file, as a shell command of the model's might.
TALKATIVE = """
found = json.load(open(os.environ["FOUND"]))
everything = json.dumps([found, dict(os.environ)])
print(everything)
print(*found, file=sys.stderr)
first = say(llm, task.messages)
say(llm, [*task.messages, first, user(json.dumps(found))])
urls = [os.environ[name] for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")]
inherited = [name for name, value in os.environ.items() if value in found]
return {"answer": found[0], "all": everything, "inherited": inherited, "urls": urls}
"""


@pytest.mark.parametrize("is_command", [False, True], ids=["function", "command"])
def test_an_agent_inherits_no_key_of_ours_and_leaks_none(tmp_path, monkeypatch, secrets, is_command):
    (tmp_path / "found").write_text(json.dumps(list(secrets.values())))
    monkeypatch.setenv("FOUND", str(tmp_path / "found"))
    agent = as_command(tmp_path, TALKATIVE) if is_command else TALKATIVE

    [[episode]] = play_agent(tmp_path, agent, itertools.repeat("Hi."))

    assert sorted(episode.state["inherited"]) == ["PGPASSWORD", "SEARCH_KEY"]
    assert all(url.startswith("http://127.0.0.1:" if is_command else "nowhere:") for url in episode.state["urls"])
    log = (tmp_path / "agent.log").read_text()
    trained_on = make_runner().chat.codec.decode(episode.ids)
    assert leaked(secrets, repr(episode), log, trained_on) == []
    assert all(f"${JUDGE}" in text for text in (episode.answer, log, trained_on))


def test_a_stray_client_has_neither_the_users_key_nor_an_address(tmp_path, secrets):
    pytest.importorskip("openai")
    body = """
    import openai
    say(llm, task.messages)
    client = openai.OpenAI(max_retries=0)
    assert client.base_url.scheme == "nowhere"
    try:
        client.models.list()
    except openai.APIConnectionError as error:
        return {"answer": client.api_key, "cause": type(error.__cause__).__name__}
    """
    [[episode]] = play_agent(tmp_path, body, itertools.repeat("Hi."))
    assert (episode.answer, episode.state["cause"]) == ("none", "UnsupportedProtocol")


SHELL_TOOL = """
import os, agentrl

@agentrl.tool
def variable(name: str) -> str:
    return os.environ.get(name, "unset")
"""


def test_a_run_guards_the_key_that_its_settings_name(terse, tmp_path, monkeypatch):
    monkeypatch.setenv(JUDGE, "a-key-of-the-judges")
    (tmp_path / "shell.py").write_text(SHELL_TOOL)

    def in_process(name: str) -> str:
        return os.environ[name]

    class Asking(Environment):
        def reset(self, task):
            return Observation(task.messages, [*self.tools, in_process])

        async def step(self, reply):
            calls = [Call(name, {"name": JUDGE}) for name in ("variable", "in_process")]
            return Step(await run_calls(calls, [*self.tools, in_process]), done=True)

    with chat_api(lambda body: '{"reason": "Fine.", "score": 0.5}') as api:
        keywords = {"env": Asking, "tools": [tmp_path / "shell.py"], "tool": {"builtin": False}, "template": "chatml"}
        keywords |= {"judge": {"model": "m", "url": api.url, "key_env": JUDGE}, "eval": {"every": 0}, "rollout": {}}
        run = agentrl.train(**toy_keywords(terse, tmp_path / "run", steps=1, batch=1, **keywords))

    results = {tuple(message["content"] for message in episode.messages[-2:]) for episode in run.episodes()}
    assert results == {("unset", f"${JUDGE}")}
    assert "a-key-of" not in str(contents(run.folder))
