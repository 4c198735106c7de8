"""The text-to-SQL environment."""

import asyncio
import contextlib
import functools
import json
import runpy
import sqlite3

import pytest

from agentrl.config.settings import Source
from agentrl.errors import InputError
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.env_tasks import own_tasks
from tests.helpers.episodes import ask, call, make_runner, play
from tests.helpers.files import ROOT, contents


def load(split, folder=None):
    return own_tasks(Source("sql", env_args={"folder": folder} if folder else {}), split, 10_000)


def write_database(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "CREATE TABLE t (n INTEGER, word TEXT);"
            "INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, CAST(x'e9' AS TEXT)), (4, x'00ff');"
        )


@pytest.fixture
def attempt(tmp_path):
    """Plays the model's queries on a small database."""
    write_database(tmp_path / "a #1.sqlite")
    sql = load_environment("sql")
    env = type("Small", (sql,), {})
    env.__init__ = functools.partialmethod(sql.__init__, folder=tmp_path, row_limit=2, query_seconds=0.2)

    def run(*queries, gold="SELECT n FROM t"):
        task = ask(extra={"database": "a #1.sqlite", "gold_sql": gold})
        replies = [call("query", sql=query) for query in queries]
        return play(make_runner(env=env, turns=9), [*replies, "Done."], task)

    return run


@pytest.mark.parametrize(
    ("gold", "query", "success"),
    [
        ("SELECT n FROM t", "select n as m from t order by n desc;", True),
        ("SELECT n FROM t", "SELECT n FROM t LIMIT 3", False),  # though the rows that are shown are the same
        ("SELECT n FROM t WHERE n < 4", "SELECT n FROM t", False),
        ("SELECT n FROM t ORDER BY n", "SELECT n FROM t ORDER BY n DESC", False),
        ("SELECT n FROM (SELECT n FROM t ORDER BY n) WHERE 'order by' != ''", "SELECT 5 - n FROM t", True),
        ("SELECT word FROM t", "SELECT DISTINCT word FROM t", False),
        ("SELECT 0.3, 2", "SELECT 0.1 + 0.2, 2.0", True),
        ("SELECT n FROM t WHERE 0", "", False),
        ("SELECT n FROM t", "SELECT n FROM missing", False),
    ],
)
def test_success_compares_whole_results(attempt, gold, query, success):
    episode = attempt(query, gold=gold)
    assert episode.success is success
    assert episode.rewards["right_result"] == 2 * success


def test_only_the_last_query_counts(attempt):
    assert attempt("SELECT 1", "SELECT n FROM t").success
    assert not attempt("SELECT n FROM t", "SELECT nonsense").success
    assert not attempt().success


def test_results_are_limited_in_rows_time_and_size(attempt):
    endless = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT "
    queries = [endless + "x FROM c", endless + "COUNT(*) FROM c", "SELECT zeroblob(1e9)"]
    episode = attempt(*queries, "SELECT word, 1e999 FROM t WHERE n > 2")

    assert [json.loads(message["content"]) for message in episode.messages if message["role"] == "tool"] == [
        {"first_rows": [[1], [2]]},
        {"error": "the query took more than 0.2 seconds"},
        {"error": "string or blob too big"},
        [["\ufffd", "inf"], ["<2 bytes>", "inf"]],
    ]


def test_nothing_can_be_written(attempt, tmp_path):
    before = contents(tmp_path)
    other = tmp_path / "other.sqlite"
    writes = ["DELETE FROM t", "DROP TABLE t", "CREATE TEMP TABLE u (a)", "PRAGMA user_version = 1"]
    episode = attempt(*writes, f"ATTACH '{other}' AS o", f"VACUUM INTO '{other}'", "SELECT 1; DELETE FROM t")

    results = [json.loads(message["content"]) for message in episode.messages if message["role"] == "tool"]
    assert [list(result) for result in results] == [["error"]] * 7
    assert contents(tmp_path) == before


def test_the_built_in_tasks_are_the_generators_and_held_out_databases_are_unseen(tmp_path):
    runpy.run_path(ROOT / "datasets/generate_sql.py")["main"](tmp_path)
    train = load("train")
    held_out = load("heldout")

    assert (train, held_out) == (load("train", tmp_path), load("heldout", tmp_path))
    assert (len(train), len(held_out)) == (360, 120)
    assert not {task.extra["database"] for task in train} & {task.extra["database"] for task in held_out}

    runner = make_runner(env=load_environment("sql"))
    for task in held_out[:20]:
        episode = asyncio.run(runner.demonstrate(task))
        assert episode.success
        assert f"{task.id.split('-')[0]}(" in episode.messages[3]["content"]


SPIDER_ROW = {"db_id": "db", "question": "How many?", "query": "SELECT count(*) FROM t", "sql": {"from": []}}
BIRD_ROW = {"db_id": "db", "question": "How many?", "SQL": "SELECT count(*) FROM t", "evidence": "Count rows."}


@pytest.mark.parametrize(
    ("split", "questions", "databases", "row"),
    [
        ("train", "train_spider.json", "database", SPIDER_ROW),
        ("heldout", "dev.json", "database", SPIDER_ROW),
        ("test", "test.json", "test_database", SPIDER_ROW),
        ("train", "train/train.json", "train/train_databases/train_databases", BIRD_ROW),
        ("heldout", "dev_20240627/dev.json", "dev_20240627/dev_databases", BIRD_ROW),
        ("heldout", "mini_dev_sqlite.json", "dev_databases", BIRD_ROW),
    ],
)
def test_spiders_and_birds_layouts(tmp_path, split, questions, databases, row):
    write_database(tmp_path / databases / "db/db.sqlite")
    broken = {"db_id": "db", "question": "?", "query": "SELECT nothing FROM t"}
    (tmp_path / questions).write_text(json.dumps([row, broken]), encoding="utf-8-sig")

    [task] = load(split, tmp_path)
    assert task.extra == {"database": f"{databases}/db/db.sqlite", "gold_sql": "SELECT count(*) FROM t"}
    assert task.messages[0]["content"] == ("How many?\nHint: Count rows." if row is BIRD_ROW else "How many?")


def test_what_a_folder_lacks_is_named(tmp_path):
    with pytest.raises(InputError, match=r"there is no train_spider\.json or train\.json in"):
        load("train", tmp_path)
    (tmp_path / "train.json").write_text(json.dumps([SPIDER_ROW]))
    with pytest.raises(InputError, match=r"there is no database/db/db\.sqlite"):
        load("train", tmp_path)
