"""Text to SQL. The model explores a SQLite database, and succeeds if its last query gives the right rows."""

import asyncio
import contextlib
import json
import logging
import re
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentrl import Call, Environment, Episode, Observation, Reply, Step, StopReason, Task, Tool, run_calls

log = logging.getLogger("agentrl.sql")

BUILT_IN = Path(__file__).parents[1] / "datasets" / "sql"
SYSTEM = "Answer the question from the database. List its tables, then query it. Your last query must give the answer."

# The files that hold each split's questions, in Spider, BIRD and BIRD's Mini-Dev. Any other split is SPLIT.json.
QUESTION_FILES = {"train": ("train_spider.json", "train.json"), "heldout": ("dev.json", "mini_dev_sqlite.json")}

NO_PARAMETERS = {"type": "object", "properties": {}}
SQL_PARAMETER = {"type": "object", "properties": {"sql": {"type": "string"}}, "required": ["sql"]}

READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
MAX_VALUE_BYTES = 1_000_000
MAX_GOLD_ROWS = 100_000
GOLD_SECONDS = 60.0
DECIMALS = 6  # to which numbers are compared

Row = tuple[Any, ...]


class Database:
    """A SQLite file that can only be read, and only for so long."""

    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
        self._connection.text_factory = lambda data: data.decode(errors="replace")  # Spider has some Latin-1
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)

    def columns_by_table(self) -> dict[str, list[str]]:
        self._connection.set_authorizer(None)
        self._connection.set_progress_handler(None, 0)
        tables: dict[str, list[str]] = {}
        for table, column in self._connection.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c "
            "WHERE t.type IN ('table', 'view') AND t.name NOT GLOB 'sqlite_*' ORDER BY t.rowid, c.cid"
        ):
            tables.setdefault(table, []).append(column)
        return tables

    def select(self, sql: str, most_rows: int, seconds: float) -> list[Row]:
        """The query's first rows. Raises sqlite3.Error if it is wrong, would write, or takes too long."""
        deadline = time.thread_time() + seconds  # CPU time, so that a busy machine changes no reward
        # Read-only mode alone would still allow ATTACH and VACUUM INTO, which reach other files.
        self._connection.set_authorizer(_allow_only_reading)
        self._connection.set_progress_handler(lambda: time.thread_time() > deadline, 1000)
        try:
            with contextlib.closing(self._connection.execute(sql)) as cursor:
                if cursor.description is None:
                    raise sqlite3.ProgrammingError("this is not a query")
                return cursor.fetchmany(most_rows)
        except sqlite3.OperationalError:
            if time.thread_time() > deadline:
                raise sqlite3.OperationalError(f"the query took more than {seconds:g} seconds") from None
            raise

    def close(self) -> None:
        self._connection.close()


def _allow_only_reading(action: int, *details: Any) -> int:
    return sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY


def same_result(rows: list[Row], gold_rows: list[Row], gold_sql: str) -> bool:
    """Repeated rows count. Their order counts only if the right query sorts its result."""
    rows = [_rounded(row) for row in rows]
    gold_rows = [_rounded(row) for row in gold_rows]
    if _sorts_its_result(gold_sql):
        return rows == gold_rows
    return Counter(rows) == Counter(gold_rows)


def _rounded(row: Row) -> Row:
    return tuple(round(value, DECIMALS) if isinstance(value, float) else value for value in row)


def _sorts_its_result(sql: str) -> bool:
    """An ORDER BY in a string, a subquery or a window does not."""
    outer = re.sub(r"'[^']*'|\"[^\"]*\"", "", sql)
    removed = 1
    while removed:
        outer, removed = re.subn(r"\([^()]*\)", " ", outer)
    return re.search(r"\border\s+by\b", outer, re.IGNORECASE) is not None


def _shown(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if value in (float("inf"), float("-inf")):
        return str(value)
    return value


def outcome(episode: Episode) -> dict[str, float]:
    """A right result earns most. A query that at least runs earns a little, which gives a weak model a start."""
    return {"right_result": 2.0 * bool(episode.success), "query_runs": 0.5 * (episode.state["sql"] is not None)}


def read_questions(file: Path) -> list[dict[str, Any]]:
    try:
        rows = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f"{file} must hold a list of questions, each an object")
    return rows


class Sql(Environment):
    """A task names its `database`, as a path within `folder`, and has the right query in `gold_sql`.

    The methods are plain `def`, so each episode has a thread of its own, and a slow query holds up no other.
    """

    rewards = ("format", "unfinished", outcome)

    def __init__(
        self, tools: Any = (), *, folder: Path = BUILT_IN, row_limit: int = 20, query_seconds: float = 5.0
    ) -> None:
        if row_limit < 1 or not query_seconds > 0:
            raise ValueError("row_limit and query_seconds must be above 0")
        self.tools = [
            Tool("list_tables", "List the tables and their columns.", NO_PARAMETERS, self.list_tables),
            Tool("query", "Run a SQLite SELECT.", SQL_PARAMETER, self.query),
        ]
        self.folder = folder
        self.row_limit = row_limit
        self.query_seconds = query_seconds
        self.database: Database | None = None
        self.state: dict[str, Any] = {"sql": None}  # the last query, if it ran

    # Tasks

    def load_tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """Reads Spider's or BIRD's files. A question whose own query does not compile is left out."""
        file = self._find_questions(split)
        if file is None:
            return

        broken = []
        paths: dict[str, Path] = {}
        for number, row in enumerate(read_questions(file), 1):
            gold_sql = row.get("query") or row.get("SQL")
            if not (gold_sql and row.get("db_id") and row.get("question")):
                raise ValueError(f'{file}: question {number} needs "db_id", "question", and "query" or "SQL"')
            if row["db_id"] not in paths:
                paths[row["db_id"]] = self._find_database(file, row["db_id"])
            path = paths[row["db_id"]]

            try:
                with contextlib.closing(Database(path)) as database:
                    database.select(f"EXPLAIN {gold_sql}", 1, GOLD_SECONDS)
            except sqlite3.Error as error:
                broken.append(f"question {number}: {error}")
                continue

            hint = f"\nHint: {row['evidence']}" if row.get("evidence") else ""
            yield {
                "id": f"{row['db_id']}-{number}",
                "messages": [{"role": "user", "content": row["question"] + hint}],
                "database": path.relative_to(self.folder).as_posix(),
                "gold_sql": gold_sql,
            }
        if broken:
            log.warning("%s: left out %d questions whose own query fails. First %s", file, len(broken), broken[0])

    def _find_questions(self, split: str) -> Path | None:
        """In the folder or one level down, since BIRD comes as a folder for each split."""
        names = QUESTION_FILES.get(split, (f"{split}.json",))
        for name in names:
            found = [*self.folder.glob(name), *sorted(self.folder.glob(f"*/{name}"))]
            if found:
                return found[0]
        if split == "heldout" and self.folder.is_dir():
            return None
        raise FileNotFoundError(f"there is no {' or '.join(names)} in {self.folder}")

    def _find_database(self, questions: Path, name: str) -> Path:
        """NAME/NAME.sqlite, in database/, dev_databases/ or the like beside the questions."""
        for pattern in ("*database*", "*database*/*database*"):  # BIRD's archives unpack one level deeper
            for folder in sorted(questions.parent.glob(pattern)):
                if (folder / name / f"{name}.sqlite").is_file():
                    return folder / name / f"{name}.sqlite"
        raise FileNotFoundError(f"there is no database/{name}/{name}.sqlite beside {questions}")

    # An episode

    def reset(self, task: Task) -> Observation:
        if not {"database", "gold_sql"} <= task.extra.keys():
            raise ValueError('a task needs "database" and "gold_sql". For Spider or BIRD, pass --env_args.folder.')
        self.database = Database(self.folder / task.extra["database"])
        return Observation([{"role": "system", "content": SYSTEM}, *task.messages], self.tools, self.state)

    def step(self, reply: Reply) -> Step:
        if not reply.calls:
            return Step(done=True)
        return Step(asyncio.run(run_calls(reply.calls, self.tools)))

    async def list_tables(self, arguments: dict[str, Any]) -> str:
        assert self.database
        tables = self.database.columns_by_table()
        return "\n".join(f"{table}({', '.join(columns)})" for table, columns in tables.items())

    async def query(self, arguments: dict[str, Any]) -> Any:
        assert self.database
        self.state["sql"] = None
        rows = self.database.select(arguments["sql"], self.row_limit + 1, self.query_seconds)
        self.state["sql"] = arguments["sql"]

        shown = [[_shown(value) for value in row] for row in rows[: self.row_limit]]
        if len(rows) > self.row_limit:
            return {"first_rows": shown}
        return shown

    def succeeded(self, episode: Episode) -> bool:
        """Compares whole results, not only the rows that were shown. If the right query fails, so does this."""
        assert self.database
        if episode.stop is not StopReason.DONE or self.state["sql"] is None:
            return False

        gold_sql = episode.task.extra["gold_sql"]
        gold_rows = self.database.select(gold_sql, MAX_GOLD_ROWS + 1, GOLD_SECONDS)
        if len(gold_rows) > MAX_GOLD_ROWS:
            raise ValueError(f"the right query gives more than {MAX_GOLD_ROWS:,} rows")
        try:
            rows = self.database.select(self.state["sql"], len(gold_rows) + 1, self.query_seconds)
        except sqlite3.Error:
            return False
        return same_result(rows, gold_rows, gold_sql)

    def close(self) -> None:
        if self.database:
            self.database.close()

    def demonstrate(self, task: Task) -> list[Reply]:
        return [
            Reply(calls=(Call("list_tables", {}),)),
            Reply(calls=(Call("query", {"sql": task.extra["gold_sql"]}),)),
            Reply("That is the answer."),
        ]
