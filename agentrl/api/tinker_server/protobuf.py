"""Newer clients send batches and take results as protobuf. Here it is turned into the JSON form, and back."""

import functools
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from agentrl.episode import Json
from agentrl.errors import InputError


class _ProtoField(NamedTuple):
    number: int
    name: str
    type: str  # a scalar type, or a key of _MESSAGES
    repeated: bool = False


# Only the fields that are used. On the wire, a map is a repeated key and value, and an enum is an int.
_MESSAGES = {
    # A forward request
    "ForwardRequest": [
        _ProtoField(1, "model_id", "string"),
        _ProtoField(2, "seq_id", "int32"),
        _ProtoField(3, "data", "Datum", repeated=True),
        _ProtoField(4, "loss_fn", "string"),
        _ProtoField(5, "numeric_config", "NumberEntry", repeated=True),
        _ProtoField(6, "forward_only", "bool"),
        _ProtoField(7, "all_config", "KeyEntry", repeated=True),
        _ProtoField(8, "head_losses", "KeyEntry", repeated=True),
    ],
    "Datum": [
        _ProtoField(1, "model_input", "Chunk", repeated=True),
        _ProtoField(2, "loss_fn_inputs", "TensorEntry", repeated=True),
    ],
    "Chunk": [_ProtoField(1, "encoded_text", "EncodedText")],
    "EncodedText": [_ProtoField(1, "tokens", "bytes")],
    "Tensor": [
        _ProtoField(1, "dense", "bytes"),
        _ProtoField(3, "dtype", "int32"),
        _ProtoField(4, "shape", "int64", repeated=True),
    ],
    # The result of a forward pass
    "ForwardResult": [
        _ProtoField(1, "loss_fn_output_type", "string"),
        _ProtoField(2, "loss_fn_outputs", "ArrayRecord", repeated=True),
        _ProtoField(3, "metrics", "NumberEntry", repeated=True),
    ],
    "ArrayRecord": [
        _ProtoField(2, "fields", "ColumnEntry", repeated=True),
        _ProtoField(3, "num_datums", "int64"),
    ],
    "Column": [
        _ProtoField(1, "data", "bytes"),
        _ProtoField(2, "offsets", "bytes"),
        _ProtoField(3, "dtype", "int32"),
    ],
    # The result of sampling
    "SampleResult": [
        _ProtoField(1, "sequences", "SampledSequence", repeated=True),
        _ProtoField(2, "prompt_logprobs", "bytes"),
    ],
    "SampledSequence": [
        _ProtoField(1, "stop_reason", "int32"),
        _ProtoField(2, "tokens", "bytes"),
        _ProtoField(3, "logprobs", "bytes"),
    ],
    # The entries of maps
    "KeyEntry": [_ProtoField(1, "key", "string")],
    "NumberEntry": [_ProtoField(1, "key", "string"), _ProtoField(2, "value", "double")],
    "TensorEntry": [_ProtoField(1, "key", "string"), _ProtoField(2, "value", "Tensor")],
    "ColumnEntry": [_ProtoField(1, "key", "string"), _ProtoField(2, "value", "Column")],
}

# Arrays travel as little-endian bytes.
_FLOAT32 = "<f4"
_INT32 = "<i4"
_INT64 = "<i8"

# The values of the enums.
_FLOAT32_CODE = 1
_DTYPES_BY_CODE = {_FLOAT32_CODE: _FLOAT32, 2: _INT64, 3: _INT32}
_STOP_REASON_CODES = {"stop": 0, "length": 1}


def decode_forward_request(body: bytes) -> Json:
    """The JSON form of a forward or forward_backward request."""
    try:
        request = _message_classes()["ForwardRequest"].FromString(body)
        data = [_decode_datum(datum) for datum in request.data]
    except (message.DecodeError, ValueError, KeyError):
        raise InputError("the body is not a forward_backward request in protobuf") from None

    config = {entry.key: entry.value for entry in request.numeric_config}
    has_text_config = any(entry.key not in config for entry in request.all_config)
    if request.head_losses or has_text_config:
        raise InputError("losses on further heads, and text in loss_fn_config, are not supported")

    return {
        "model_id": request.model_id,
        "seq_id": request.seq_id or None,  # a field that is not set reads as 0
        "forward_only": request.forward_only,
        "forward_backward_input": {"data": data, "loss_fn": request.loss_fn, "loss_fn_config": config},
    }


def _decode_datum(datum: Any) -> Json:
    chunks: list[Json] = []
    for chunk in datum.model_input:
        if chunk.HasField("encoded_text"):
            chunks.append({"tokens": _unpack(chunk.encoded_text.tokens, _INT32)})
        else:
            chunks.append({})  # an image or a sound, which is refused as in the JSON form

    inputs = {}
    for entry in datum.loss_fn_inputs:
        tensor = entry.value
        inputs[entry.key] = {"data": _unpack(tensor.dense, _DTYPES_BY_CODE[tensor.dtype]), "shape": list(tensor.shape)}
    return {"model_input": {"chunks": chunks}, "loss_fn_inputs": inputs}


def can_encode(result: Json) -> bool:
    """Only the results of sampling and of forward passes have a protobuf form."""
    return "sequences" in result or "loss_fn_outputs" in result


def encode_result(result: Json) -> bytes:
    """The protobuf form of a result for which `can_encode` holds."""
    if "sequences" in result:
        return _encode_sample_result(result)
    return _encode_forward_result(result)


def _encode_sample_result(result: Json) -> bytes:
    sequences = []
    for sequence in result["sequences"]:
        encoded = {
            "stop_reason": _STOP_REASON_CODES[sequence["stop_reason"]],
            "tokens": _pack(sequence["tokens"], _INT32),
            "logprobs": _pack(sequence["logprobs"], _FLOAT32),
        }
        sequences.append(encoded)

    prompt_logprobs = _pack(result["prompt_logprobs"] or (), _FLOAT32)  # None becomes NaN, as the client spells it
    sample_result = _message_classes()["SampleResult"](sequences=sequences, prompt_logprobs=prompt_logprobs)
    return sample_result.SerializeToString()


def _encode_forward_result(result: Json) -> bytes:
    # The log-probs of all data form one column, with the byte offset at which each datum's begin.
    rows = [_pack(output["logprobs"]["data"], _FLOAT32) for output in result["loss_fn_outputs"]]
    offsets = np.cumsum([0] + [len(row) for row in rows])
    column = {"data": b"".join(rows), "offsets": _pack(offsets, _INT64), "dtype": _FLOAT32_CODE}
    record = {"fields": [{"key": "logprobs", "value": column}], "num_datums": len(rows)}

    forward_result = _message_classes()["ForwardResult"](
        loss_fn_output_type=result["loss_fn_output_type"],
        loss_fn_outputs=[record],
        metrics=[{"key": name, "value": value} for name, value in result["metrics"].items()],
    )
    return forward_result.SerializeToString()


def _pack(values: Any, dtype: str) -> bytes:
    return np.array(values, dtype).tobytes()


def _unpack(packed: bytes, dtype: str) -> list[Any]:
    return np.frombuffer(packed, dtype).tolist()


@functools.cache
def _message_classes() -> dict[str, Any]:
    """A class for each of _MESSAGES. They are built at run time, so that no generated code has to be kept."""
    file = descriptor_pb2.FileDescriptorProto(name="wire", syntax="proto3")
    for name, fields in _MESSAGES.items():
        file.message_type.add(name=name, field=[_field_descriptor(field) for field in fields])

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


def _field_descriptor(field: _ProtoField) -> Any:
    label = "LABEL_REPEATED" if field.repeated else "LABEL_OPTIONAL"
    options: Json = {"name": field.name, "number": field.number, "label": label}
    if field.type in _MESSAGES:
        options["type_name"] = f".{field.type}"
    else:
        options["type"] = f"TYPE_{field.type.upper()}"
    return descriptor_pb2.FieldDescriptorProto(**options)
