"""Schemas as people write them."""

import asyncio
import random

import jsonschema
import jsonschema_specifications
import pytest

from agentrl import Call, Tool, run_calls
from agentrl.tools.plain_schemas import is_plain
from agentrl.tools.schemas import call_error, read_schema

BACKTRACKING = "^([a-zA-Z0-9]+ ?)+$"
SENTENCE = "Please send the quarterly report to the finance team tomorrow!"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DEFINITIONS = {"$defs": {"unit": {"enum": ["C", "F"]}}}


def tool_with(schema):
    return read_schema({"name": "f", "parameters": {"type": "object", "properties": {"x": schema}, **DEFINITIONS}})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^[\p{L} ]+$"}, "Zoë Núñez", "R2"),
        ({"pattern": r"^(?<year>\d{4})-\d{2}$"}, "2024-01", "2024-01\n"),
        ({"pattern": r"^\d+$"}, "12", "١٢"),
        ({"pattern": r"^[\w-.]+\@x$"}, "a-b.c@x", "a b@x"),
        ({"pattern": r"\A(?P<word>[a-z]+)\Z"}, "abc", "AabcZ"),
        ({"pattern": r"^[\w-.]+\@\p{L}$"}, "a-b@é", "a@p{L}"),
        ({"pattern": r"\A(?P<digit>\d)(?P=digit)\z"}, "11", "١١"),
        ({"pattern": r"(?i)^[a-f]{,2}$"}, "Ab", "abc"),
        ({"pattern": r"^{\w+}\ \[x]$"}, "{a} [x]", "a [x]"),
        ({"pattern": r"^[a\-z]\\A$"}, "-\\A", "b\\A"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "+."),  # pydantic's Decimal
        ({"pattern": ZOD_EMAIL}, "o'b+1@a-b.org", "a..b@c.org"),
        ({"pattern": r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"}, "😀", "a"),  # zod's emoji
        ({"patternProperties": {r"^\p{Lu}": {"type": "integer"}}}, {"É": 1, "é": "1"}, {"É": "1"}),
        ({"patternProperties": {r"^\p{Lu}": {}}, "additionalProperties": False}, {"É": 1}, {"é": 1}),
        ({"allOf": [{"patternProperties": {r"^\p{Lu}": {}}}], "unevaluatedProperties": False}, {"É": 1}, {"é": 1}),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.995),
        ({"type": "string", "nullable": True}, None, 1),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"allOf": [{"$ref": "#/$defs/unit"}], "nullable": True}, None, "K"),
        ({"type": "string", "nullable": False}, "a", None),
        ({"type": "ARRAY", "items": {"type": "STRING"}}, ["a"], [1]),
        ({"type": "array", "items": [{"type": "string"}, {"type": "integer"}]}, ["a", 1], [1, "a"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"type": "object", "properties": {"next": {"$ref": "#/properties/x"}}}, {"next": {}}, {"next": 1}),
    ],
)
def test_a_schema_means_what_its_author_meant(schema, valid, invalid):
    tools = [tool_with(schema)]
    assert call_error(Call("f", {"x": valid}), tools) is None
    assert call_error(Call("f", {"x": invalid}), tools).startswith("x")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "#/properties/x"}, "leads back to itself"),
        ({"anyOf": [{"type": "string"}, {"allOf": [{"$ref": "#/properties/x"}]}]}, "leads back to itself"),
        ({"$ref": "#/$defs/missing"}, "not in its schema"),
        ({"$ref": "#/$defs/unit/enum"}, "not in its schema"),
        ({"pattern": "(a"}, "is not a 'regex'"),
        ({"pattern": "(" * 100_000}, "is not a 'regex'"),
        ({"pattern": "[" * 100_000}, "is not a 'regex'"),
        ({"pattern": r"^\pL$"}, "is not a 'regex'"),  # it must not pass as the letters pL
        ({"prefixItems": 5}, "no JSON Schema"),
    ],
    ids=range(9),
)
def test_a_schema_that_can_check_no_call_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        tool_with(schema)


def test_a_pattern_that_backtracks_gives_an_error_while_other_episodes_go_on():
    finished = []

    async def run(arguments):
        return "ok"

    async def episode(name, schema, value):
        tool = Tool("f", "", {"properties": {"x": schema}}, run)
        [message] = await run_calls([Call("f", {"x": value})], [tool])
        finished.append((name, message["content"]))

    async def play():
        await asyncio.gather(episode("slow", {"pattern": BACKTRACKING}, SENTENCE), episode("other", {}, SENTENCE))
        await episode("key", {"patternProperties": {BACKTRACKING: {}}}, {SENTENCE * 2: 1})
        await episode("next", {"pattern": BACKTRACKING}, "Please send it")

    asyncio.run(play())
    assert [name for name, _ in finished] == ["other", "slow", "key", "next"]
    assert ["takes too long" in content for _, content in finished] == [False, True, True, False]
    assert finished[-1][1] == "ok"


def test_the_quick_check_passes_only_what_the_library_passes():
    rng = random.Random(0)
    drafts = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator]
    keywords = ["type", "properties", "items", "anyOf"] * 5 + ["x-order"]
    for address in jsonschema_specifications.REGISTRY:
        if "2020-12" in address or "draft-07" in address:
            keywords += jsonschema_specifications.REGISTRY.contents(address).get("properties", ())
    keywords.sort()
    values = ["string", "dict", "(", [], ["string", "null"], ["string", "string"], [1], 0, -1, 1.5, True, None, {}]

    def random_schema(depth):
        schema = {}
        for keyword in rng.sample(keywords, rng.randint(1, 2)):
            schema[keyword] = rng.choice(values)
            if depth and keyword in ("properties", "items", "anyOf"):
                inner = random_schema(depth - 1)
                schema[keyword] = rng.choice([inner, [inner], {"a": inner}])
        return schema

    plain = [schema for schema in (random_schema(2) for _ in range(4000)) if is_plain(schema)]
    assert 300 < len(plain) < 2000
    for draft in drafts:
        meta_validator = draft(draft.META_SCHEMA)
        assert [schema for schema in plain if not meta_validator.is_valid(schema)] == []
