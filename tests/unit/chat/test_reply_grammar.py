"""In every call syntax, a grammar allows what the template writes, and nothing that reads back as invalid."""

import json
import random

import jsonschema
import numpy as np
import pytest

from agentrl import Call, Reply
from agentrl.chat.masks import GrammarError
from agentrl.chat.parse import join_parts, split_reply
from agentrl.chat.probing import GREETING
from agentrl.chat.reply_grammar import Demand, Shape, reply_grammar
from tests.helpers.chat import SYNTAX_OF_TEMPLATE, make_chat, real_chat

PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "near": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TRIP = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^[A-Z]\d$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "note": {"type": ["string", "null"], "description": "Anything."},
        "place": {"$ref": "#/$defs/Place"},
        "stops": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
        "unit": {"enum": ["km", "km/h", None]},
    },
    "required": ["days", "place"],
    "additionalProperties": False,
    "$defs": {"Place": PLACE},
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
SCHEMAS = {"plan": TRIP, "plan_b": NOTHING}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
SHAPES = tuple(Shape(name, schema, strict=True) for name, schema in SCHEMAS.items())
ANSWER = {
    "type": "object",
    "properties": {"name": {"type": "string"}},
    "required": ["name"],
    "additionalProperties": False,
}


@pytest.fixture(params=[*SYNTAX_OF_TEMPLATE, "chatml"], scope="module")
def chat(request):
    return make_chat("chatml") if request.param == "chatml" else real_chat(request.param)


def grammar_of(chat, tools=SHAPES, must_call=False, one_call=False, answer=None, thinking=False):
    in_think_block = chat.is_in_think_block(chat.prompt_ids([GREETING], TOOLS, thinking))
    return reply_grammar(chat, Demand(tools, must_call, one_call, answer, thinking, in_think_block))


def random_replies(chat, count, tools=TOOLS, thinking=False, **demand):
    """Finished replies of a model that writes noise, and tries every marker, also spelled in plain tokens."""
    grammar = grammar_of(chat, thinking=thinking, **demand)
    syntax = chat.dialect.syntax
    example = chat.codec.decode(chat.reply_ids(Reply(calls=(Call("plan", {"days": 99}),)), [GREETING], TOOLS))
    markers = [
        syntax.think_opener,
        syntax.think_closer,
        syntax.closer,
        example,
        example,
        '"',
        "}",
        "]",
        "\n</parameter>",
    ]
    markers += [*syntax.value_closers, *syntax.other_leads, chat.codec.decode([min(chat.stop_ids)])]
    snippets = [chat.codec.encode(text) for marker in markers for text in (marker, chat.codec.escape(marker))]
    in_think_block = chat.is_in_think_block(chat.prompt_ids([GREETING], TOOLS, thinking))

    rng = random.Random(0)
    replies = []
    for _ in range(20 * count):
        matcher, ids, wanted = grammar.matcher(), [], []
        while len(ids) < 400 and not chat.stop_ids & set(ids[-1:]):
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little"))
            if not wanted and rng.random() < 0.6:
                wanted = list(rng.choice(snippets))
            if wanted and wanted[0] not in allowed:
                wanted = []
            ids.append(wanted.pop(0) if wanted else int(rng.choice(allowed)))
            matcher.advance(ids[-1])
        assert grammar.allows(ids), chat.codec.decode(ids)
        if ids[-1] in chat.stop_ids:
            text = chat.codec.decode(ids[:-1])
            replies.append(join_parts(text, split_reply(text, in_think_block, syntax, tools, "answer" in demand)))
        if len(replies) == count:
            return replies
    raise AssertionError("too few replies end")


def assert_valid_calls(reply):
    for call in reply.calls:
        assert call.error is None, reply.text
        jsonschema.validate(call.arguments, SCHEMAS[call.name])


@pytest.mark.parametrize("thinking", [False, True])
def test_a_forced_call_is_always_made_and_fits_its_schema(chat, thinking):
    replies = random_replies(chat, 15, must_call=True, thinking=thinking)
    for reply in replies:
        assert reply.calls and not reply.content and not reply.unbalanced_tags, reply.text
        assert_valid_calls(reply)
    assert {call.name for reply in replies for call in reply.calls} == set(SCHEMAS)
    assert any(len(reply.calls) > 1 for reply in replies) == chat.dialect.parallel


def test_a_named_tool_is_called_once(chat):
    for reply in random_replies(chat, 5, must_call=True, one_call=True):
        assert len(reply.calls) == 1


def test_with_strict_tools_a_reply_may_be_text_but_has_no_invalid_call(chat):
    replies = random_replies(chat, 40)
    for reply in replies:
        assert_valid_calls(reply)
    assert {bool(reply.calls) for reply in replies} == {True, False}


def test_an_answer_is_json_of_its_format_even_with_markers_in_its_strings(chat):
    replies = random_replies(chat, 15, answer=ANSWER, thinking=True)
    for reply in replies:
        assert_valid_calls(reply)
        if not reply.calls:
            jsonschema.validate(json.loads(reply.content), ANSWER)
    assert not all(reply.calls for reply in replies)


def test_what_the_template_writes_is_allowed(chat):
    arguments = {"days": 3, "place": {"city": "Oslo", "near": {"city": "Ås"}}, "stops": [True], "unit": "km/h"}
    if chat.dialect.name == "pythonic":  # its template has Python's quotes and words, and the grammar JSON's
        arguments = {"days": 3}
    shapes = (Shape("plan", TRIP | {"required": ["days"]}, True), SHAPES[1])
    calls = (Call("plan", arguments), Call("plan_b", {}))[: 1 + chat.dialect.parallel]

    def allows(reply, **demand):
        return grammar_of(chat, shapes, **demand).allows(chat.reply_ids(reply, [GREETING], TOOLS))

    assert allows(Reply(calls=calls)) and allows(Reply(calls=calls), must_call=True)
    assert allows(Reply("Any < text {at all}.")) and not allows(Reply("Text."), must_call=True)
    assert allows(Reply('{"name": "x"}'), answer=ANSWER) and not allows(Reply('{"name": 1}'), answer=ANSWER)
    assert not allows(Reply(calls=(Call("plan", {"days": 31}),)))


def test_a_schema_that_cannot_be_followed_is_refused_only_if_it_is_strict(chat):
    schema = {"type": "object", "properties": {"ids": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(GrammarError, match=r"the strict tool odd: .*uniqueItems"):
        grammar_of(chat, (*SHAPES, Shape("odd", schema, strict=True)))

    grammar = grammar_of(chat, (*SHAPES, Shape("odd", schema, strict=False)), must_call=True)
    for call, is_allowed in [(Call("odd", {"a": 1, "b": 2}), True), (Call("odd", {}), True), (Call("plan", {}), False)]:
        assert grammar.allows(chat.reply_ids(Reply(calls=(call,)), [GREETING], TOOLS)) == is_allowed


@pytest.mark.parametrize("template", ["qwen3_coder", "gemma4_v10"])
@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({f"p{number}": {"type": "integer"} for number in range(300)}, "at most 256 parameters"),
        ({"day": {"type": "string", "format": "date"}}, "can't be held to format"),
        ({"none": {"enum": []}}, "allows no value"),
        ({"two words": {"type": "string"}}, "can't have a parameter named"),
    ],
)
def test_what_a_syntax_of_fields_cannot_follow_is_refused(template, properties, message):
    with pytest.raises(GrammarError, match=message):
        grammar_of(real_chat(template), (Shape("odd", {"type": "object", "properties": properties}, strict=True),))
