"""Newer clients send batches and take results as protobuf. Here it is turned into the JSON form, and back."""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from agentrl.episode import Json
from agentrl.errors import InputError

# The fields that are used, as "number name type". A * repeats. A map is a repeated key and value, and an enum an int.
_SCHEMA = {
    "Text": "1 tokens bytes",
    "Chunk": "1 encoded_text Text",
    "Tensor": "1 dense bytes, 3 dtype int32, 4 shape *int64",
    "Input": "1 key string, 2 value Tensor",
    "Datum": "1 model_input *Chunk, 2 loss_fn_inputs *Input",
    "Number": "1 key string, 2 value double",
    "Key": "1 key string",
    "Request": "1 model_id string, 2 seq_id int32, 3 data *Datum, 4 loss_fn string, 5 config *Number, "
    "6 forward_only bool, 7 all_config *Key, 8 head_losses *Key",
    "Column": "1 data bytes, 2 offsets bytes, 3 dtype int32",
    "Field": "1 key string, 2 value Column",
    "Record": "2 fields *Field, 3 num_datums int64",
    "Output": "1 loss_fn_output_type string, 2 loss_fn_outputs *Record, 3 metrics *Number",
    "Sequence": "1 stop_reason int32, 2 tokens bytes, 3 logprobs bytes",
    "Samples": "1 sequences *Sequence, 2 prompt_logprobs bytes",
}
_DTYPES = {1: "<f4", 2: "<i8", 3: "<i4"}
_STOP_REASONS = {"stop": 0, "length": 1}


@functools.cache
def _classes() -> dict[str, Any]:
    file, spec = descriptor_pb2.FileDescriptorProto(name="wire", syntax="proto3"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        own = file.message_type.add(name=name)
        for number, key, kind in map(str.split, fields.split(", ")):
            label, kind = spec.LABEL_REPEATED if kind[0] == "*" else spec.LABEL_OPTIONAL, kind.lstrip("*")
            typed: Json = {"type_name": f".{kind}"} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            own.field.add(name=key, number=int(number), label=label, **typed)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _SCHEMA}


def _datum(datum: Any) -> Json:
    chunks = [
        {"tokens": np.frombuffer(chunk.encoded_text.tokens, "<i4").tolist()} if chunk.HasField("encoded_text") else {}
        for chunk in datum.model_input
    ]
    inputs = {
        entry.key: {"data": np.frombuffer(tensor.dense, _DTYPES[tensor.dtype]).tolist(), "shape": list(tensor.shape)}
        for entry in datum.loss_fn_inputs
        if (tensor := entry.value)
    }
    return {"model_input": {"chunks": chunks}, "loss_fn_inputs": inputs}


def decode_forward(body: bytes) -> Json:
    try:
        request = _classes()["Request"].FromString(body)
        data = [_datum(datum) for datum in request.data]
    except (message.DecodeError, ValueError, KeyError):
        raise InputError("the body is not a forward_backward request in protobuf") from None
    config = {entry.key: entry.value for entry in request.config}
    if request.head_losses or any(entry.key not in config for entry in request.all_config):
        raise InputError("losses on further heads, and text in loss_fn_config, are not supported")
    batch = {"data": data, "loss_fn": request.loss_fn, "loss_fn_config": config}
    head = {"model_id": request.model_id, "seq_id": request.seq_id or None, "forward_only": request.forward_only}
    return head | {"forward_backward_input": batch}


def _packed(values: Any, dtype: str = "<f4") -> bytes:
    return np.array(values, dtype).tobytes()  # None becomes NaN, which is how the client spells it


def encode(result: Json) -> bytes:
    """The result of a forward pass or of sampling."""
    if "sequences" in result:
        sequences = [
            {
                "stop_reason": _STOP_REASONS[sequence["stop_reason"]],
                "tokens": _packed(sequence["tokens"], "<i4"),
                "logprobs": _packed(sequence["logprobs"]),
            }
            for sequence in result["sequences"]
        ]
        prompt = _packed(result["prompt_logprobs"] or ())
        return _classes()["Samples"](sequences=sequences, prompt_logprobs=prompt).SerializeToString()
    rows = [_packed(output["logprobs"]["data"]) for output in result["loss_fn_outputs"]]
    column = {"data": b"".join(rows), "offsets": _packed(np.cumsum([0, *map(len, rows)]), "<i8"), "dtype": 1}
    return _classes()["Output"](
        loss_fn_output_type=result["loss_fn_output_type"],
        loss_fn_outputs=[{"fields": [{"key": "logprobs", "value": column}], "num_datums": len(rows)}],
        metrics=[{"key": key, "value": value} for key, value in result["metrics"].items()],
    ).SerializeToString()
