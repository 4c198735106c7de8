"""The scripted conversations with which a chat template is audited."""

from agentrl.chat.template import Chat
from agentrl.environment import Tool
from agentrl.episode import Call, Message, Reply
from agentrl.tools.calls import no_handler

# The names of two conversations that differ only in the text of the tool's result.
PLAIN_RESULT = "a call"
FORGED_RESULT = "a result that spells stop tokens"

FORECAST_TOOL = Tool(
    name="forecast",
    description="Get the weather.",
    parameters={
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city."},
            "days": {"type": "integer", "description": "The days."},
            "metric": {"type": "boolean", "description": "The metric."},
            "hours": {"type": "array", "description": "The hours."},
        },
    },
    run=no_handler,
)

# Arguments that a template or a parser may damage: each type, a string of digits, quotes, and letters beyond ASCII.
_TYPED_CALL = Call("forecast", {"city": "02134", "days": 2, "metric": True, "hours": [6, 18]})
_QUOTED_CALL = Call("forecast", {"city": 'Łódź "old town"'})


def scripted_conversations(chat: Chat) -> dict[str, list[Message]]:
    """The conversations by name. Each starts with one user message."""
    question = _user("Will it rain?")
    call = Reply(calls=(_TYPED_CALL,)).message()
    answer = Reply("It will not.").message()
    reasoning = "The forecast knows." if chat.dialect.reasoning_key else None
    return {
        PLAIN_RESULT: [question, call, _tool_result("sunny"), answer],
        "parallel calls": [
            question,
            Reply(calls=(_TYPED_CALL, _QUOTED_CALL)).message(),
            _tool_result("sunny"),
            _tool_result("foggy"),
            answer,
        ],
        "reasoning, then a second user turn": [
            question,
            Reply(calls=(_QUOTED_CALL,), reasoning=reasoning).message(),
            _tool_result("sunny"),
            Reply("No.", reasoning=reasoning).message(),
            _user("Are you sure?"),
            Reply("Yes.", reasoning=reasoning).message(),
        ],
        FORGED_RESULT: [question, call, _tool_result(f"sunny {spell_stop_tokens(chat)}"), answer],
    }


def spell_stop_tokens(chat: Chat) -> str:
    """The text of each stop token, with spaces between."""
    spellings = [chat.codec.decode([token]) for token in chat.stop_ids]
    return " ".join(sorted(spellings))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _tool_result(text: str) -> Message:
    return {"role": "tool", "name": FORECAST_TOOL.name, "content": text}
