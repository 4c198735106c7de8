"""Checks `agentrl serve` of a random model with each API's own client. It runs in the environment of the agent SDKs."""

import sys
from typing import Literal

import anthropic
import openai
import pydantic

URL, KEY = sys.argv[1:]
OPENAI = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0)
ANTHROPIC = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0)
MESSAGES = [{"role": "user", "content": "Go."}]
GREEDY = {"model": "m", "extra_body": {"temperature": 0}}


class Weather(pydantic.BaseModel):
    sky: Literal["clear", "grey"]
    is_warm: bool


class Noise(pydantic.BaseModel):
    text: str = pydantic.Field(pattern="^[a-z]{300}$")


def chat():
    options = {
        "model": "m",
        "messages": MESSAGES,
        "max_tokens": 60,
        "seed": 1,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = OPENAI.chat.completions.create(**options)
    chunks = [chunk.choices[0] for chunk in OPENAI.chat.completions.create(**options, stream=True)]
    assert len({choice.message.content for choice in whole.choices}) == 2
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.delta.content or "" for chunk in own) == choice.message.content
        entries = [entry for chunk in own if chunk.logprobs for entry in chunk.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert {len(entry.top_logprobs) for entry in entries} == {2}

    with OPENAI.chat.completions.stream(model="m", messages=MESSAGES, response_format=Weather, logprobs=True) as stream:
        [choice] = stream.get_final_completion().choices
    assert isinstance(choice.message.parsed, Weather)
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content

    tools = [openai.pydantic_function_tool(Weather)]
    named = {"type": "function", "function": {"name": "Weather"}}
    with OPENAI.chat.completions.stream(model="m", messages=MESSAGES, tools=tools, tool_choice=named) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)


def responses():
    whole = OPENAI.responses.parse(input="Go.", text_format=Noise, **GREEDY)
    with OPENAI.responses.stream(input="Go.", text_format=Noise, **GREEDY) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert "".join(pieces) == whole.output_text and len(pieces) > 1
    assert OPENAI.responses.input_tokens.count(model="m", input="Go.").input_tokens == whole.usage.input_tokens


def messages():
    options = {"messages": MESSAGES, "max_tokens": 400, **GREEDY}
    assert isinstance(ANTHROPIC.messages.parse(**options, output_format=Weather).parsed_output, Weather)

    options["output_config"] = {
        "format": {"type": "json_schema", "schema": Noise.model_json_schema() | {"additionalProperties": False}}
    }
    whole = ANTHROPIC.messages.create(**options)
    with ANTHROPIC.messages.stream(**options) as stream:
        pieces = list(stream.text_stream)
        assert stream.get_final_message().usage == whole.usage
    assert "".join(pieces) == whole.content[0].text and len(pieces) > 1
    assert ANTHROPIC.messages.count_tokens(model="m", messages=MESSAGES).input_tokens == whole.usage.input_tokens


chat()
responses()
messages()
