"""Rows from Arrow's batches, as of Parquet files and hub data sets, without what Arrow adds to them.

Arrow gives a column one type. So an object gets the keys of every row, with nulls for those that it lacked, and an
integer becomes a float if any other row has a float there. Both are undone here.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from agentrl.data.source_row import MAX_ROW_CHARS, ROW_TOO_LONG, SourceRow
from agentrl.episode import Json
from agentrl.errors import InputError, brief
from agentrl.system.files import strict_json

_BATCH_ROWS = 1024
_MAX_ROW_BYTES = 4 * MAX_ROW_CHARS  # in UTF-8, a character has at most 4
_HUB_SPEC = re.compile(r"(?P<name>[^:@]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")


def hub_rows(spec: str) -> Iterator[SourceRow]:
    """Streams the rows of a data set on the Hugging Face hub. `spec` is NAME[:CONFIG][@SPLIT]."""
    import datasets

    datasets.disable_progress_bars()
    parts = _HUB_SPEC.fullmatch(spec)
    if not parts:
        raise InputError(f"hf:{spec} must look like hf:OWNER/NAME[:CONFIG][@SPLIT]")

    try:
        dataset = datasets.load_dataset(parts["name"], parts["config"], split=parts["split"] or "train")
    except Exception as error:  # the hub and each file format raise their own kinds
        raise InputError(f"cannot load the data set {spec}. {brief(error)}") from error
    yield from dataset_rows(dataset, f"hf:{spec}")


def dataset_rows(dataset: Any, name: str) -> Iterator[SourceRow]:
    """The rows of a `datasets.Dataset`."""
    return batch_rows(dataset.with_format("arrow").iter(_BATCH_ROWS), name)


def batch_rows(batches: Iterable[Any], name: str) -> Iterator[SourceRow]:
    """The rows of record batches or tables. Raises InputError."""
    number = 0
    for batch in batches:
        row_type = pa.struct(list(batch.schema))
        if batch.nbytes > _MAX_ROW_BYTES:  # as Python's values, a long row would take many times its size
            for index in range(batch.num_rows):
                if batch.slice(index, 1).nbytes > _MAX_ROW_BYTES:
                    raise InputError(f"{name}, row {number + index + 1}: {ROW_TOO_LONG}")

        for row in batch.to_pylist():
            number += 1
            where = f"{name}, row {number}"
            try:
                value = _check_json_limits(_restore(row, row_type))
            except ValueError as error:
                raise InputError(f"{where}: {error}") from None
            yield SourceRow(where, value)


def _check_json_limits(row: Json) -> Json:
    """The row after a round trip through JSON, which holds it to the same limits as a row in a JSON file."""
    text = strict_json.dumps(row)
    if len(text) > MAX_ROW_CHARS:
        raise ValueError(ROW_TOO_LONG)
    return strict_json.loads(text)


def _restore(value: Any, arrow_type: Any, depth: int = 0) -> Any:
    """The JSON value that was written, from Arrow's. A row has depth 0, and its columns depth 1."""
    if isinstance(arrow_type, pa.BaseExtensionType) and arrow_type.extension_name == "arrow.json":
        return strict_json.loads(value) if isinstance(value, str) else value

    if isinstance(value, dict) and pa.types.is_struct(arrow_type):
        return _restore_object(value, arrow_type, depth)
    if isinstance(value, list) and pa.types.is_map(arrow_type):
        return {str(key): _restore(item, arrow_type.item_type, depth + 1) for key, item in value}
    if isinstance(value, list):
        return [_restore(item, arrow_type.value_type, depth + 1) for item in value]
    if isinstance(value, float):
        return _restore_number(value, depth)
    if isinstance(value, bytes):
        raise ValueError("it holds binary data, such as an image, and tasks are text")
    if value is None or isinstance(value, str | int):
        return value
    return str(value)  # dates and decimals


def _restore_object(value: Json, struct_type: Any, depth: int) -> Json:
    """Leaves out the nulls that stand for the keys of other rows."""
    restored = {}
    for field in struct_type:
        item = value[field.name]
        # A schema's `default` that is null in every row was written so, since Arrow invents no key.
        if item is not None or (field.name == "default" and pa.types.is_null(field.type)):
            restored[field.name] = _restore(item, field.type, depth + 1)
    return restored


def _restore_number(value: float, depth: int) -> float | int | None:
    """A whole number inside a column, such as a call's argument, is an integer. A column of floats stays one."""
    if not math.isfinite(value):
        return None
    if depth > 1 and value.is_integer():
        return int(value)
    return value
