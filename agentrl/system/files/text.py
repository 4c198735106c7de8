"""Turns the bytes of a user's file into text. Every reader gets its text from `text_decoder`."""

import io
from collections.abc import Iterator
from typing import IO

from agentrl.errors import InputError

_CHUNK_BYTES = 64 * 1024


def text_decoder(errors: str) -> io.IncrementalNewlineDecoder:
    """A decoder for UTF-8, or for the encoding that a byte order mark names. Line ends become \\n."""
    import webencodings  # late, since `make gpu` runs on hosts without it

    return io.IncrementalNewlineDecoder(webencodings.IncrementalDecoder("utf-8", errors), translate=True)


def stream_text(file: IO[bytes]) -> Iterator[str]:
    """The file's text, chunk by chunk.

    A byte that is not UTF-8 comes through as a lone surrogate, so that `check_utf8` can name its line.
    """
    decoder = text_decoder(errors="surrogateescape")
    while True:
        chunk = file.read(_CHUNK_BYTES)
        yield decoder.decode(chunk, final=not chunk)
        if not chunk:
            return


def stream_lines(file: IO[bytes], max_chars: int) -> Iterator[str]:
    """The lines of `stream_text`, with their line ends.

    So that an endless line can't fill the memory, the stream may stop within a line of more than `max_chars`.
    """
    unfinished: list[str] = []  # the parts of a line that spans chunks
    for chunk in stream_text(file):
        *lines, rest = chunk.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
        for line in lines:
            yield line + "\n"

        unfinished.append(rest)
        if sum(map(len, unfinished)) > max_chars:
            break

    last_line = "".join(unfinished)
    if last_line:
        yield last_line


def check_utf8(text: str, name: str, first_line: int = 1) -> None:
    """Raises InputError if streamed text, which starts at `first_line` of the file `name`, had a bad byte."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise not_utf8(name, first_line + text.count("\n", 0, error.start)) from None


def not_utf8(name: str, line: int) -> InputError:
    """The error for a file in another encoding."""
    return InputError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.")
