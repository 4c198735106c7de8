"""CSV files as people save them give the tasks of a clean one, or a message that names the cause."""

import pytest

from agentrl.data.tasks import read_tasks
from agentrl.errors import InputError

CLEAN = 'question,answer\n"Capital, of France?",Paris\nHalf of 7?,3.5\n'
BODY = CLEAN.partition("\n")[2]


@pytest.fixture
def read(tmp_path):
    def run(text):
        (tmp_path / "rows").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_tasks(tmp_path / "rows")

    return run


def essence(tasks):
    return [(task.id, task.messages, task.answers) for task in tasks]


@pytest.mark.parametrize(
    "text",
    [
        "Question,Expected Answer\n" + BODY,
        "Geography quiz\n" + CLEAN,
        '[Draft] Quiz, "week 3,\nBy Ann; 2024,\n,\n' + CLEAN,
        "Question\n\n" + CLEAN,
        "# exported today\n" + CLEAN,
        '#,question,answer\n1,"Capital, of France?",Paris\n2,Half of 7?,3.5\n',
        CLEAN.replace("Paris", "['Paris']"),
        CLEAN.replace("Paris", '"[""Paris""]"'),
        CLEAN.replace("3.5", '="3.5"'),
        'question , answer\n"Capital, of France?", Paris \nHalf of 7?, "3.5"\n,\n',
        "Quiz, week 3, part 1\nquestion;answer\nCapital, of France?;Paris\nHalf of 7?;3,5\n",
        "\nsep=|\nquestion|answer\nCapital, of France?|Paris\nHalf of 7?|3.5\n",
    ],
)
def test_it_gives_the_clean_file_s_tasks_without_a_warning(read, caplog, text):
    assert essence(read(text)) == essence(read(CLEAN))
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    "line", ["Total,2", "TOTAL:,", "# checked by Ann", "# checked, twice", "// x", "Question,Answer"]
)
def test_a_line_that_is_no_task_is_skipped_with_a_warning(read, caplog, line):
    assert essence(read(f"{CLEAN}{line}\n")) == essence(read(CLEAN))
    assert "rows:4" in caplog.text


@pytest.mark.parametrize("line", ["# of legs on a cat,4", "#1 hit of 1999?,Believe", "Total,A French oil company"])
def test_a_task_that_only_starts_like_one_is_read(read, line):
    assert len(read(f"{CLEAN}{line}\n")) == 3


def test_a_number_loses_the_spreadsheet_s_format(read):
    cells = {
        "(2500.25)": "-2500.25",
        "25,5-": "-25.5",
        "3.000.000": "3000000",
        "3\u202f000,5": "3000.5",
        "0,125": "0.125",
    }
    cells |= {"1.234,5": "1234.5", "(1,2)": "(1,2)", "007": "007"}
    tasks = read("question;answer\n" + "".join(f"Q;{cell}\n" for cell in cells))
    assert [task.answers[0] for task in tasks] == list(cells.values())


def test_a_point_that_may_mark_thousands_is_warned_of(read, caplog):
    assert read("question;answer\nQ;3.141")[0].answers == ("3.141",)
    assert "read as decimals" in caplog.text


def test_named_columns_are_found_under_a_title(cli, tmp_path):
    (tmp_path / "rows").write_text("Quiz\nFrage;Antwort\nDie Hälfte von 7?;3,5\n")
    _, out, _ = cli("data", tmp_path / "rows", "--columns.prompt=frage", "--columns.answer=Antwort")
    assert '"answers": ["3.5"]' in out


def test_true_and_false_are_read_in_each_spelling(read):
    for expected, words in {False: "FALSE False no 0 FALSCH FAUX", True: "TRUE true Yes 1 WAHR VRAI"}.items():
        tasks = read("question,Single Turn\n" + "".join(f"Q,{word}\n" for word in words.split()))
        assert [task.extra["single_turn"] for task in tasks] == [expected] * 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,single_turn\nQ,maybe", ":2: single_turn must be true or false, not maybe"),
        ("question;answer\nQ;1,234", ":2: .*1,234 is ambiguous. Write 1234 or 1.2340"),
        ("question,answer\n,4", ":2: question must be a string that is not empty"),
        ("question,answer\nQ,#REF!", ":2: answer is #REF!"),
        ("question,answer\nA, B or C?,A", ":2: .*Put a cell that holds ',' in double quotes"),
        ('question,answer\n"Q,1\nR,2', ":2: not valid CSV"),
        ("question,Question\nQ,R", ":1: a column name appears twice: question"),
        (b"PK\x03\x04...", ": this is a workbook"),
        ('// mine\n{"question": "Q"}', ": it starts with a comment"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=f"rows{message}"):
        read(text)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (["2024-01-30", "45322", "1 Feb 2024"], "rows:3: .* 45322 is how a spreadsheet saves the date 2024-01-31"),
        (["45322.0", "45323", "2024-01-30 08:00"], "rows:2: .* the date 2024-01-31"),
        (["14:00", "0.645833333"], "rows:3: .* the time 15:30"),
    ],
)
def test_a_date_or_time_that_was_saved_as_a_number_is_refused_with_its_cause(read, answers, message):
    with pytest.raises(InputError, match=message):
        read("question,answer\n" + "".join(f"When?,{answer}\n" for answer in answers))


def test_such_a_number_stays_where_it_may_well_be_meant(read, caplog):
    assert len(read("question,answer\na,45322\nb,0.5\nc,12\nd,14:00")) == 4
    assert len(read("question,answer,checker\na,45322,math\nb,2024-01-30,")) == 2
    assert not caplog.text
    assert read("question,answer\na,45322\nb,2024-01-30\nc,12\nd,Paris")[0].answers == ("45322",)
    assert "the date 2024-01-31" in caplog.text


def test_a_whole_column_of_such_numbers_is_warned_of(read, caplog):
    read("question,answer\na,17885\nb,45322")
    assert not caplog.text
    read("question,answer\na,45337\nb,45322")
    assert "45337 is how a spreadsheet saves the date 2024-02-15" in caplog.text
