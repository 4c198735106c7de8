"""Which columns are taken for the prompt and the answer, and what the user is told of it."""

import json

import pytest

from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from agentrl.training.setup.tasks import load_splits
from tests.helpers.files import write_rows

QUESTION = [{"role": "user", "content": "Q"}]
CITY = ["New York City", "NYC"]


@pytest.fixture
def data(cli, tmp_path):
    """Runs `agentrl data`. Returns the native rows and stderr."""

    def run(rows, *flags):
        status, out, err = cli("data", write_rows(tmp_path / "rows", rows), *flags)
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()], err

    return run


@pytest.fixture
def training_tasks(tmp_path):
    def load(rows, *flags):
        config = parse_config(["--data", str(write_rows(tmp_path / "rows", rows)), "--eval.every=0", *flags])
        return load_splits(config, config.sources()[""], "").train

    return load


@pytest.mark.parametrize(
    "row",
    [
        {"problem": "Q", "solution": r"Six sevens are \boxed{41}.", "answer": "42"},
        {"problem": "Q", "solution": r"Six sevens are \boxed{42}."},
        {"prompt": QUESTION, "solution": "42"},
        {"prompt": QUESTION, "label": 42},
        {"messages": QUESTION, "ground_truth": "42"},
        {"messages": [*QUESTION, {"role": "assistant", "content": "42"}], "answer": "42", "label": "easy"},
        {"input": "Q", "target": "42"},
        {"query": "Q", "finalAnswer": "42"},
        {"question": "Q", "Answer": "42"},
        {"Question": "Q", "Expected Answer": "42"},
        {"question": "Q", "answers": {"text": ["42", "42"], "answer_start": [1, 5]}},
    ],
)
def test_common_columns_give_the_prompt_and_the_answer(data, row):
    [native], err = data([row])
    assert (native["messages"], native["answers"]) == (QUESTION, ["42"])
    assert "warning" not in err


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": QUESTION, "reward_model": {"style": "rule", "ground_truth": {"target": CITY}}},
        {"prompt": QUESTION, "reward_model": {"ground_truth": CITY}},
        {"prompt": QUESTION, "reward_model": {"ground_truth": json.dumps({"target": CITY})}},
        {"question": "Q", "golden_answers": CITY},
        {"question": "Q", "possible_answers": json.dumps(CITY)},
        {"question": "Q", "answer": CITY},
        {"question": "Q", "answer": {"value": "NYC", "aliases": CITY}},
        {"question": "Q", "answer": "NYC", "answer_aliases": ["New York City"]},
    ],
)
def test_any_one_alias_earns_the_reward(cli, tmp_path, row):
    rows = write_rows(tmp_path / "rows", [row])

    def judge(text):
        said = write_rows(tmp_path / "said", [{"id": "1", "text": text}])
        return json.loads(cli("eval", "--data", rows, "--predictions", said, "--json")[1])["accuracy"]

    assert [judge(text) for text in ("It is New York City.", "It is NYC.", "It is Paris.")] == [1, 1, 0]


def test_lists_that_ask_for_all_stay_so(data):
    rows, err = data([{"question": "Q", "answers": CITY}, {"question": "Q", "answer": [2, 3]}])
    assert [row["answers"] for row in rows] == [CITY, ["2", "3"]]
    assert 'In 1 of 2 rows, a reply must state all of "answer"' in err


def test_an_alpaca_row_is_a_conversation(data):
    [row], _ = data([{"instruction": "Translate.", "input": "cat", "output": "chat", "history": [["Hi", "Salut"]]}])
    contents = [message["content"] for message in row["messages"] + row["continuation"]]
    assert contents == ["Hi", "Salut", "Translate.\n\ncat", "chat"]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["cod", "whale", "eel"], "answer": 1},
        {"options": ["A) cod", "B) whale", "C) eel"], "answer": "b"},
        {"options": {"A": "cod", "B": "whale", "C": "eel"}, "answer": "whale"},
        {"choices": {"text": ["cod", "whale", "eel"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"A": "cod", "B": "whale", "C": "eel", "answer": "B"},
    ],
)
def test_options_join_the_question_and_the_answer_is_a_letter(data, row):
    [native], _ = data([{"question": "Q", **row}])
    assert native["messages"][0]["content"] == "Q\nA. cod\nB. whale\nC. eel"
    assert native["answers"] == ["B"]
    assert data([native])[0] == [native]


def test_it_says_what_it_understood(data, tmp_path):
    _, err = data([{"problem": "Q", "solution": "42", "level": 1}, {"problem": "R", "solution": "7", "level": 2}])
    assert err.splitlines() == [
        f'{tmp_path}/rows: 2 rows in the layout plain, with the prompt from "problem".',
        '  Gold: answers from "solution" in 2 rows.',
        '  Unused, unless your environment or reward reads them: "level".',
    ]


@pytest.mark.parametrize(
    ("second_row", "warning"),
    [
        ({"anwser": "4"}, '"anwser" is not read as the answer. If it is, pass --columns.answer "anwser".'),
        ({"solution": "An essay.\nIt has no box."}, '"solution" is not read as the answer.'),
        ({"answer": "07/03/2024"}, "the answer is a date whose day and month are unclear."),
        ({"answer": "NaN"}, "way to write a missing value"),
        ({"answer": ""}, "the answer is missing, though other rows have theirs."),
        ({"answer": "4", "single_trun": True}, 'built-in rewards ignore "single_trun". Did you mean "single_turn"?'),
        ({"answer": "4", "tool": ["f"]}, 'built-in rewards ignore "tool". Did you mean "tools"?'),
        ({"answer": "4", "checker": "maths"}, '"checker" is ignored'),
    ],
)
def test_a_later_row_s_oddity_is_told_with_its_count_and_first_place(data, tmp_path, second_row, warning):
    odd = {"question": "Q", **second_row}
    _, err = data([{"question": "Q", "answer": "4"}, odd, odd])
    [line] = [line for line in err.splitlines() if warning in line]
    assert line.startswith("warning: In 2 of 3 rows, ")
    assert line.endswith(f"The first: {tmp_path}/rows:2.")


def test_flags_name_the_columns(cli, data, training_tasks, tmp_path):
    rows = [{"Frage": "Q", "Antwort": "4", "Auch": ["vier"], "Text": "Vier.", "answer": "5"}]
    flags = ["--columns.prompt=Frage", "--columns.answer=antwort", "--columns.aliases=Auch", "--columns.reply=Text"]
    [row], _ = data(rows, *flags, "--reward.checker=exact")
    assert (row["messages"], row["answers"], row["answer_aliases"]) == (QUESTION, ["4"], ["vier"])
    assert row["checker"] == "exact"

    [task] = training_tasks(rows, *flags, "--config=sft", "--eval.split=0", "--reward.checker=exact")
    assert (task.answers, task.extra["checker"]) == (("4",), "exact")
    assert task.extra["continuation"] == [{"role": "assistant", "content": "Vier."}]

    status, _, err = cli("data", tmp_path / "rows", "--columns.prompt=Frage", "--columns.answer=Antwrot")
    assert status == 2
    assert "has Antwrot. Did you mean Antwort?" in err
    assert "--columns.prompt" in cli("data", tmp_path / "rows")[2]


def test_a_flag_can_name_a_key_inside_a_column(data):
    [row], err = data([{"prompt": "Q", "extra_info": {"result": 24}}], "--columns.answer=extra_info.result")
    assert row["answers"] == ["24"]
    assert "Unused" not in err


def test_a_row_s_checker_wins_over_the_setting(cli, data, tmp_path):
    rows, _ = data(
        [{"question": "Q", "answer": "Paris", "checker": "Text"}, {"question": "Q", "answer": "Paris"}],
        "--reward.checker=exact",
    )
    said = write_rows(tmp_path / "said", [{"id": row["id"], "text": "It is Paris."} for row in rows])
    _, out, _ = cli("eval", "--data", write_rows(tmp_path / "native", rows), "--predictions", said, "--json")
    assert json.loads(out)["accuracy"] == 0.5


def test_nothing_is_guessed_for_an_environment_that_judges_in_its_own_way(training_tasks):
    [task] = training_tasks([{"prompt": "Q", "label": "harmless", "choices": ["a", "b"]}], "--env=chat")
    assert (list(task.messages), task.answers) == (QUESTION, ())


@pytest.mark.parametrize(
    ("row", "flags", "is_warned_of"),
    [
        ({"question": "Q"}, [], True),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "A"}]}, [], True),
        ({"question": "Q"}, ["--judge.model=m"], False),
        ({"question": "Q"}, ["--reward.functions=mine.py:f"], False),
        ({"question": "Q", "answer": 4}, [], False),
        ({"question": "Q", "calls": []}, [], False),
    ],
)
def test_rl_on_rows_that_no_reward_can_judge_is_warned_of(training_tasks, caplog, row, flags, is_warned_of):
    training_tasks([row], *flags)
    assert ("In 1 of 1 rows, no reward can tell a right reply from a wrong one" in caplog.text) == is_warned_of


def test_sft_leaves_out_a_row_with_nothing_to_learn(training_tasks, caplog):
    rows = [{"messages": [*QUESTION, {"role": "assistant", "content": "A", "weight": weight}]} for weight in (0, 1)]
    assert [task.id for task in training_tasks(rows, "--config=sft", "--eval.split=0")] == ["2"]
    assert "a weight of 0. The first: 1." in caplog.text


def recorded(reply):
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": reply}]}


@pytest.mark.parametrize(
    ("layout", "column", "good", "bad"),
    [
        (recorded, "label", True, False),
        (recorded, "kto_tag", True, False),
        (recorded, "label", 1, 0),
        (recorded, "label", 1, -1),
        (recorded, "label", "1.0", "-1.0"),
        (recorded, "label", "good", "Bad"),
        (recorded, "label", "chosen", "rejected"),
        (recorded, "label", "thumbs up", "thumbs-down"),
        (lambda reply: {"prompt": "Q", "completion": reply}, "Label", "TRUE", "FALSE"),
        (lambda reply: {"instruction": "Q", "output": reply}, "kto_tag", True, False),
    ],
)
def test_a_reply_that_is_rated_as_bad_is_left_out(training_tasks, caplog, layout, column, good, bad):
    rows = [layout("Rude.") | {column: bad}, layout("Kind.") | {column: good}]
    [task] = training_tasks(rows, "--config=sft")
    assert (task.id, task.extra["continuation"][0]["content"], task.answers) == ("2", "Kind.", ())
    assert f'Leaving out 1 row whose "{column}" rates the reply as bad' in caplog.text
    with pytest.raises(InputError, match="every reply is rated as bad"):
        training_tasks(rows[:1], "--config=sft")


def test_a_label_that_is_a_class_or_an_answer_leaves_out_nothing(data):
    rows = [recorded("Sad.") | {"label": "negative"}, {"question": "Q", "label": False}]
    assert len(data(rows)[0]) == 2
    [row], _ = data([recorded("Sad.") | {"label": 0}], "--columns.answer=label")
    assert row["answers"] == ["0"]
