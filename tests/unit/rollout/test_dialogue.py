"""--env dialogue: a simulated user, behind an API or loaded locally."""

import json

import pytest

from agentrl import Call, Task
from agentrl.config.parsing import parse_config
from agentrl.engines.clients.user import END_MARK, GREETING
from agentrl.runs.episodes import read_episodes
from agentrl.training.setup.environments import open_env_specs
from tests.helpers.chat_api import KEY, chat_api, completion, refusal
from tests.helpers.episodes import call, make_runner, play
from tests.helpers.files import contents, read_lines, write_rows

PERSONA = "You want to know 6 times 7, but give the second number only when asked."
OPENING = {"role": "user", "content": "What is 6 times my number?"}


def play_dialogue(user_words, replies, task, turns=6):
    """The episode, and the requests that the user's API got."""
    with chat_api(user_words) as api:
        config = parse_config(["--env=dialogue", f"--user.url={api.url}", "--user.model=u", "--api.retries=0"])
        with open_env_specs(config) as env_specs:
            runner = make_runner(turns=turns, max_tokens=9000)
            runner.env_specs.update(env_specs)
            return play(runner, replies, task), runner, api.bodies


def test_the_user_follows_the_persona_and_sees_only_what_is_said():
    calls = (Call("calculate_math", {"expression": "6*7"}),)
    system = {"role": "system", "content": "Secret policy."}
    task = Task("t", (system, OPENING), ("calculate_math",), calls, ("42",), {"persona": PERSONA})
    replies = ["<think>Ask.</think>Which number?", call("calculate_math", expression="6*7"), "It is 42.", "Goodbye."]

    episode, runner, bodies = play_dialogue(["Seven, zebra.", "Thanks.", f"Bye. {END_MARK}"], replies, task)

    assert (episode.stop, episode.success, episode.rewards["success"]) == ("done", True, 1)
    assert PERSONA in bodies[0]["messages"][0]["content"]
    assert [(message["role"], message["content"]) for message in bodies[1]["messages"][1:]] == [
        ("user", GREETING),
        ("assistant", OPENING["content"]),
        ("user", "Which number?"),
        ("assistant", "Seven, zebra."),
        ("user", "It is 42."),
    ]
    trained = runner.chat.codec.decode([episode.ids[position] for position in episode.positions])
    assert "Seven, zebra." in runner.chat.codec.decode(episode.ids)
    assert "Which number?" in trained
    assert "zebra" not in trained


def test_a_wrong_answer_is_no_success():
    task = Task("t", (OPENING,), answers=("42",), extra={"persona": PERSONA})
    episode, _, _ = play_dialogue(["Seven.", END_MARK], ["Which?", "It is 41."], task)
    assert episode.success is False


@pytest.mark.parametrize(
    ("gold", "replies", "succeeds"),
    [
        ("31", ["It is 30.", "It is 31.", "It is 32."], False),
        ("31", ["Could it be 30?", "Then the answer is 31."], False),
        ("31", ["It is 31.", "Sorry, I meant 32."], False),
        ("31", ["6", "31"], False),
        ("31", ["Hello.", "Is 6 your first number?", "31", "Yes, it is 31.", "Goodbye."], True),
        ("Paris", ["Maybe Rome?", "Then it must be Paris."], False),
        ("Paris", ["Rome.", "Paris."], False),
        ("Paris", ["Hello!", "Which country do you mean? I can look.", "Paris.", "Goodbye."], True),
        ("blue", ["It is red.", "It is blue."], False),
        ("blue", ["Which one?", "It is blue.", "You are welcome."], True),
        ("B", ["The answer is A.", "The answer is B."], False),
        ("blue", ["Is it red?", "Is it green?", "It is blue."], False),
        ("blue", ["My guess is red.", "It is blue."], False),
        ("blue", ["Red or green?", "It is blue."], False),
        ("Paris", ["Berlin, then.", "It is Paris."], False),
        ("Paris", ["Does your flight go to Rome?", "Your flight goes to Paris."], False),
        ("Paris", ["Is it New York?", "Your flight goes to Paris."], False),
        ("31", ["I see that locker 30 is yours.", "Your locker is 31."], False),
        ("31", ["After a long search I believe it is 30.", "It is 31."], False),
        ("No", ["Yes, it is.", "No."], False),
        ("True", ["That is false.", "True."], False),
        ("No", ["Yes, I can help. Which shop?", "No, it is closed."], True),
        ("Yes", ["No problem. Which shop?", "Yes, it is open."], True),
        ("Paris", ["What is your booking ID?", "Your flight goes to Paris."], True),
        ("Paris", ["Hello, this is Acme Travel. Please give me your flight ID.", "Your flight goes to Paris."], True),
        ("Paris", ["Welcome to Acme. Your name?", "Thanks, John. I see.", "It is Paris.", "Is that all?"], True),
        ("31", ["Please give me your 6-digit member number.", "Your locker is 31."], True),
        ("31", ["Your locker is 31.", "You're welcome! We are open until 9. The fee is 5 euros."], True),
        ("31", ["I need:\n1. your name\n2. your card", "Your locker is 31."], True),
        ("shipped", ["Your order number?", "I understand. One moment.", "Your order has shipped."], True),
    ],
)
def test_guessing_across_turns_is_no_success(gold, replies, succeeds):
    task = Task("t", (OPENING,), answers=(gold,), extra={"persona": PERSONA})
    episode, _, _ = play_dialogue([*["Go on."] * (len(replies) - 1), END_MARK], replies, task)
    assert (episode.success, episode.reward) == (succeeds, succeeds)


def test_after_a_system_message_the_user_opens():
    task = Task("t", ({"role": "system", "content": "Be kind."},), extra={"persona": {"name": "Zoë"}})
    episode, _, bodies = play_dialogue(["I need help.", END_MARK], ["Gladly."], task)

    assert [message["content"] for message in episode.messages] == ["Be kind.", "I need help.", "Gladly."]
    assert '{"name": "Zoë"}' in bodies[0]["messages"][0]["content"]


def dialogue_flags(folder, model, rows=2, opened=True):
    opening = {"messages": [OPENING]} if opened else {}
    data = write_rows(folder / "tasks.jsonl", [opening | {"persona": f"No. {n}", "answer": 42} for n in range(rows)])
    flags = {"env": "dialogue", "model": model, "data": data, "out": folder / "run", "steps": 1, "batch": rows}
    flags |= {"group": 2, "eval.every": 0, "tool.builtin": "false", "rollout.max_new_tokens": 30}
    return ["train", *(f"--{name}={value}" for name, value in flags.items())]


@pytest.mark.parametrize("fault", [refusal(500, "down"), completion("", "length")])
def test_a_user_that_fails_costs_its_episodes_and_a_replay_asks_no_user(cli, terse, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("USER_KEY", KEY)

    def answer(body):
        return fault if body["messages"][0]["content"].endswith("No. 0") else f"Say {len(api.bodies)}, {KEY}"

    with chat_api(answer) as api:
        user = [f"--user.url={api.url}", "--user.model=u", "--user.key_env=USER_KEY", "--api.retries=0"]
        status, _, err = cli(*dialogue_flags(tmp_path, terse, rows=3), *user)

    assert status == 0, err
    [line] = read_lines(tmp_path / "run/metrics.jsonl")
    assert (line["dropped"], line["turns"]) == (2, 10)
    assert line["logprob_gap"] < 1e-3
    assert KEY not in err + str(contents(tmp_path / "run"))
    monkeypatch.delenv("USER_KEY")
    status, out, err = cli("replay", tmp_path / "run", "--check")
    assert status == 0, out + err


def test_a_local_user_repeats_itself_with_the_seed(cli, terse, tiny, tmp_path):
    said = []
    for name in "ab":
        (tmp_path / name).mkdir()
        flags = dialogue_flags(tmp_path / name, terse, rows=1, opened=False)
        status, _, err = cli(*flags, f"--user.model={tiny()}", "--user.max_new_tokens=5")
        assert status == 0, err
        episodes = read_episodes(tmp_path / name / "run/episodes/train-000001.jsonl")
        said.append([json.dumps(episode.messages[1]) for episode in episodes])

    assert said[0] == said[1]
    assert said[0][0] != said[0][1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a model to play the user"),
        (["--env=tools", "--user.model=u"], "has no simulated user"),
        (["--user.model=u", "--user.url=http://127.0.0.1:1", "--data=datasets/tools/hard.jsonl"], 'no "persona"'),
    ],
)
def test_what_a_dialogue_lacks_is_named(cli, terse, tmp_path, flags, message):
    status, _, err = cli(*dialogue_flags(tmp_path, terse), *flags)
    assert status == 2
    assert message in err


def test_a_spreadsheet_of_personas_trains_after_recorded_conversations(cli, terse, tmp_path):
    data = tmp_path / "people.csv"
    data.write_text("Question,System Prompt,Persona,Right Reply\nWhich?,Be kind.,You want a number.,3.40434E+19\n")
    recorded = write_rows(tmp_path / "logs.jsonl", [{"messages": [OPENING, {"role": "assistant", "content": "Ok."}]}])
    flags = [f"--data={data}", "--columns.answer=Right Reply", f"--warm_start.data={recorded}", "--warm_start.steps=1"]

    with chat_api(lambda body: END_MARK) as api:
        status, _, err = cli(*dialogue_flags(tmp_path, terse), *flags, f"--user.url={api.url}", "--user.model=u")

    assert status == 0, err
    assert "Unused" not in err
    assert "a spreadsheet has rounded" in err
    episode = next(read_episodes(tmp_path / "run/episodes/train-000001.jsonl"))
    assert (episode.messages[0]["content"], episode.success) == ("Be kind.", False)
