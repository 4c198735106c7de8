"""Turning a file's bytes into text, whole and as a stream."""

import io

import pytest

from agentrl.errors import InputError
from agentrl.system.files.reading import read_text
from agentrl.system.files.text import stream_lines

LINES = ["Łódź\u2028🦊\x0c\n", "\n", "long " * 10 + "\n", "no line end"]


@pytest.fixture(params=["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def text(request):
    return "".join(LINES).replace("\n", request.param)


@pytest.fixture(params=["utf-8", "utf-8 with a mark", "utf-16-le with a mark", "utf-16-be with a mark"])
def saved(request, text):
    encoding, _, with_mark = request.param.partition(" ")
    mark = "\ufeff" if with_mark else ""
    return (mark + text).encode(encoding)


def test_a_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    path = tmp_path / "file"
    path.write_bytes(saved)
    assert read_text(path) == "".join(LINES)


def test_lines_are_the_same_wherever_the_chunks_end(monkeypatch, saved):
    for chunk_bytes in (1, 2, 3, 7, 1000):
        monkeypatch.setattr("agentrl.system.files.text._CHUNK_BYTES", chunk_bytes)
        assert list(stream_lines(io.BytesIO(saved), max_chars=100)) == LINES


@pytest.mark.parametrize(
    "content",
    [b"a\ncaf\xe9\n", b"\xef\xbb\xbfa\n\xe9t\xe9", "a\né".encode()[:-1], "a\nb".encode("utf-16")[:-1]],
    ids=["latin-1", "latin-1 after a mark", "cut utf-8", "cut utf-16"],
)
def test_a_bad_byte_is_reported_with_its_line(tmp_path, content):
    path = tmp_path / "file"
    path.write_bytes(content)
    with pytest.raises(InputError, match="file:2: this is not UTF-8 text"):
        read_text(path)
