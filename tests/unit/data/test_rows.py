"""File types, which are recognised by content: JSONL, JSON, CSV and Parquet."""

import csv
import io
import json
import os
import subprocess
import sys
import tracemalloc

import psutil
import pyarrow as pa
import pyarrow.parquet
import pytest

from agentrl.data.native import task_to_row
from agentrl.data.rows import read_rows
from agentrl.data.tasks import read_tasks
from agentrl.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def tool(name, parameter, schema):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": {parameter: schema}}}}


ROWS = [
    {
        "id": "02134",
        "messages": [user('Łódź\u2028🦊, "a";\nb')],
        "tools": [tool("f", "a", {"type": "number", "default": None})],
        "calls": [{"name": "f", "arguments": {"a": 1}}],
    },
    {
        "id": "b",
        "messages": [user("[1] NaN")],
        "tools": [tool("f", "a", {"type": "number", "default": None}), tool("g", "b", {"type": "string"})],
        "calls": [{"name": "f", "arguments": {"a": 2.5}}, {"name": "g", "arguments": {"b": "1"}}],
        "answers": ["007"],
    },
]


def rows_as_csv(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ROWS[1]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    for row in ROWS:
        cells = {key: json.dumps(value, ensure_ascii=False) for key, value in row.items()}
        writer.writerow(cells | {"id": row["id"]})
    return text.getvalue()


TEXTS = {
    "jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "array": json.dumps(ROWS, indent=1),
    "array on a line": json.dumps(ROWS),
    "indented rows": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "csv": rows_as_csv(","),
    "csv with semicolons": rows_as_csv(";"),
}


def read_as_json(source):
    """As text, in which 1 and 1.0 differ."""
    return json.dumps([task_to_row(task) for task in read_tasks(source)])


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_values_come_back_as_written_however_the_file_was_saved(tmp_path, kind, encoding, line_end):
    text = f"\n{TEXTS[kind]}\n\n".replace("\n", line_end)
    path = tmp_path / "rows.json"
    path.write_bytes(text.encode(encoding))
    assert read_as_json(path) == json.dumps(ROWS)


def test_blank_lines_change_no_id(tmp_path):
    path = tmp_path / "rows"
    path.write_text('\n{"question": "a"}\n\n{"question": "b"}')
    assert [task.id for task in read_tasks(path)] == ["1", "2"]


@pytest.mark.parametrize("way", ["pyarrow", "datasets", "hub"])
def test_arrow_adds_no_nulls_and_no_decimals(tmp_path, way):
    import datasets

    rows = [ROWS[0] | {"answers": None}, ROWS[1]]
    path = tmp_path / "test.parquet"
    if way == "pyarrow":
        table = pa.Table.from_pylist(rows)
        assert json.dumps(table.to_pylist()[0]["calls"][0]["arguments"]) == '{"a": 1.0, "b": null}'
        pyarrow.parquet.write_table(table, path)
    else:
        datasets.Dataset.from_list(rows).to_parquet(path)

    source = f"hf:{tmp_path}@test" if way == "hub" else path
    assert read_as_json(source) == json.dumps(ROWS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"question": "a"},\n\n{"conversations": [{"from": "human"}]}]', r":4: conversations\[0\]"),
        ('[\n{"question": "a"}\n{"question": "b"}]', ":2: not valid JSON"),
        ('[{"question": "a"},', ":1: .*not valid JSON"),
        ('{"query": "a", "tools": "[{"}', ":1: tools: not valid JSON"),
        ('{"text": "a"}', ":1: .*This one has text"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', r":1: messages\[0\]: content\[0\]"),
        ('question,calls\n"a\nb",[]\nc,[{', ":4: calls: not valid JSON"),
        ("question,answer\na,1,2", ":2: .*3 cells"),
        ('{"question": "a"}\n{"question": "café"}'.encode("latin-1"), ":2: this is not UTF-8"),
        ('[\n{"question": "café"}]'.encode("latin-1"), ":2: this is not UTF-8"),
        ('{"question": "a"}'.encode("utf-16")[:-1], ": this is not UTF-16 text, though it starts so"),
        (b"PAR1 and no more", ": not a readable Parquet"),
        ("", " holds no tasks"),
        pytest.param('{"question": ' + "[" * 10**6, ":1: .*nested more than 64", id="deep"),
        pytest.param('{"question": "' + "a" * 10**7 + '"}', ":1: a row has more than", id="long"),
        pytest.param('[{"question": "' + "a" * 10**7 + '"}]', ":1: a row has more than", id="long in an array"),
    ],
)
def test_a_bad_row_names_its_file_line_and_field(tmp_path, content, message):
    path = tmp_path / "rows"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=f"rows{message}"):
        read_tasks(path)


@pytest.mark.parametrize(
    "start", ['{"question": "', '[{"question": "a"}, {"question": "', '{\n"question": "', 'question\n"']
)
def test_an_endless_row_is_refused_without_being_read(tmp_path, start):
    path = tmp_path / "rows"
    with path.open("w") as file:
        file.write(start)
        file.truncate(4 * 10**9)  # sparse

    tracemalloc.start()
    with pytest.raises(InputError, match="a row has more than"):
        read_tasks(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10**8


@pytest.mark.parametrize("window", [1, 7, 50])
def test_an_array_s_rows_do_not_depend_on_where_it_is_cut(tmp_path, monkeypatch, window):
    monkeypatch.setattr("agentrl.data.json_rows._WINDOW_CHARS", window)
    monkeypatch.setattr("agentrl.system.files.text._CHUNK_BYTES", window)
    rows = [{"question": '"]} \\' * count, "n": [{"k": 10**count}]} for count in range(1, 30)]
    (tmp_path / "rows").write_text(json.dumps(rows, indent=1))
    assert list(read_rows(tmp_path / "rows")) == [(f"{tmp_path}/rows:{2 + 8 * n}", row) for n, row in enumerate(rows)]


def long_text(size):
    return pa.array(["a" * size])


def long_list(size):
    """Its texts are one entry of a dictionary, so the file's record of its sizes shows nothing."""
    texts = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), size // 1000), ["a" * 1000])
    return pa.ListArray.from_arrays([0, len(texts)], texts)


@pytest.mark.parametrize(
    ("make", "size", "message"),
    [
        (long_text, 11 * 10**6, "row 2: a row has more than"),
        (long_text, 2 * 10**8, "from row 1: unpacking takes more than 160 MB. Most likely a row has more than"),
        (long_list, 2 * 10**9, "from row 2: unpacking takes more than 160 MB"),
    ],
)
def test_a_small_parquet_file_with_a_long_row_is_refused_before_it_is_unpacked(tmp_path, make, size, message):
    table = pa.table({"question": ["Q"] * 3, "notes": pa.concat_arrays([make(1000), make(size), make(1000)])})
    pyarrow.parquet.write_table(table, tmp_path / "rows", compression="zstd", store_schema=False)
    assert (tmp_path / "rows").stat().st_size < 20_000
    with pytest.raises(InputError, match=message):
        read_tasks(tmp_path / "rows")


def test_parquet_rows_of_nearly_the_longest_size_are_read(tmp_path):
    questions = ["é" * 9_900_000, "b" * 9_900_000]
    pyarrow.parquet.write_table(pa.table({"question": questions}), tmp_path / "rows", compression="zstd")
    assert [row.value["question"] for row in read_rows(tmp_path / "rows")] == questions


def test_no_process_stays_when_a_parquet_file_is_left_half_read(tmp_path):
    pyarrow.parquet.write_table(pa.table({"question": ["Q"] * 10**5}), tmp_path / "rows")
    before = psutil.Process().children()
    rows = read_rows(tmp_path / "rows")
    assert next(rows).value == {"question": "Q"}
    rows.close()
    assert psutil.Process().children() == before


def test_rows_with_plain_schemas_never_wait_for_the_slow_check(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.tools.validation.find_draft", None)
    parameters = {"ids": {"type": "List[int], optional", "description": "Some.", "default": ""}}
    row = {
        "query": "Q",
        "tools": [{"name": "f", "parameters": parameters}],
        "answers": [{"name": "f", "arguments": {}}],
    }
    (tmp_path / "rows").write_text(json.dumps(row))
    assert len(read_tasks(tmp_path / "rows")) == 1


def test_a_spreadsheet_is_read_and_printed_in_an_ascii_locale(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("ID;Question;Answer\n7;Łódź?;02134\n", encoding="utf-8")
    command = [sys.executable, "-m", "agentrl", "data", path]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert json.loads(result.stdout) == {"id": "7", "messages": [user("Łódź?")], "answers": ["02134"]}
