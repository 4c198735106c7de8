"""The token side of a request: what the model is given, and what its reply is held to."""

from dataclasses import dataclass

import jinja2

from agentrl.chat.masks import Grammar, GrammarError
from agentrl.chat.reply_grammar import ANY_OBJECT, Demand, Shape, reply_grammar
from agentrl.chat.template import Chat
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, ContextFull, check_schema_size


@dataclass(frozen=True)
class Prompt:
    """The ids from which a reply is sampled."""

    ids: tuple[int, ...]
    thinking: bool

    def room(self, request: ChatRequest, max_new_tokens: int, max_tokens: int) -> int:
        """The most tokens that the reply may have. Raises ContextFull if there is no room for any."""
        if len(self.ids) >= max_tokens:
            raise ContextFull(len(self.ids), max_tokens)
        return min(request.max_tokens or max_new_tokens, max_new_tokens, max_tokens - len(self.ids))


def shown_tools(request: ChatRequest) -> list[Json]:
    """A model that must not call a tool is not shown any."""
    return [] if request.tool_choice == "none" else request.tools


def build_prompt(chat: Chat, request: ChatRequest, thinking: bool) -> Prompt:
    """Renders the request's messages."""
    try:
        return Prompt(chat.prompt_ids(request.messages, shown_tools(request), thinking), thinking)
    except (InputError, jinja2.TemplateError) as error:
        raise ApiError(f"the model's chat template can't take these messages: {error}") from None


def build_grammar(chat: Chat, request: ChatRequest, prompt: Prompt) -> Grammar | None:
    """None unless the request forces a call, has a strict tool, or asks for JSON."""
    must_call = request.tool_choice == "required"
    if not (must_call or request.answer_format is not None or (request.strict_tools and shown_tools(request))):
        return None

    tools = []
    for tool in shown_tools(request):
        name = tool["function"]["name"]
        if request.required_tool in (None, name):
            tools.append(Shape(name, tool["function"].get("parameters", ANY_OBJECT), name in request.strict_tools))
    answer = None if must_call else request.answer_format
    check_schema_size([answer or {}, *(tool.schema for tool in tools)])

    demand = Demand(
        tools=tuple(tools),
        must_call=must_call,
        one_call=bool(request.required_tool) or not request.parallel_calls,
        answer=answer,
        thinking=prompt.thinking,
        in_think_block=chat.is_in_think_block(prompt.ids),
    )
    try:
        return reply_grammar(chat, demand)
    except GrammarError as error:
        raise ApiError(f"agentrl can't constrain decoding: {error}", code="invalid_json_schema") from None
