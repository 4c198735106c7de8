"""One episode of an agent whose requests go on to a model behind an API, as a baseline."""

import secrets
from http import HTTPStatus

from agentrl.config.settings import RolloutSettings
from agentrl.engines.clients.interface import LlmContextFull, LlmError, LlmReply, LlmRequest
from agentrl.episode import Message, StopReason
from agentrl.rollout.agents.branches import Exchange, find_parent
from agentrl.rollout.agents.session import AgentSession, all_or_first_error
from agentrl.rollout.chat_api.completion import shown_tools
from agentrl.rollout.chat_api.replies import Answer
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, Completion, IssuedCall, Listener
from agentrl.rollout.sources import ApiSource


class ApiAgentSession(AgentSession):
    """The agent meets the same routes and limits as under training, whichever SDK it uses."""

    def __init__(self, source: ApiSource, settings: RolloutSettings) -> None:
        super().__init__(settings)
        self._llm = source.llm
        self._temperature = source.temperature
        self._api_messages: dict[Exchange, Message] = {}

    def count_tokens(self, request: ChatRequest) -> int:
        raise ApiError("agentrl can't count the tokens of a model behind an API", code="unsupported")

    async def _answer(self, request: ChatRequest, listener: Listener | None) -> list[Exchange]:
        if request.top_logprobs is not None:
            raise ApiError("agentrl has no log-probs of a model behind an API", code="unsupported")
        parent = find_parent(self.exchanges, request)
        api_request = self._api_request(request, parent)
        try:
            replies = await all_or_first_error(self._llm.complete(api_request) for _ in range(request.replies))
        except LlmContextFull as error:
            self.limit_reached = StopReason.CONTEXT
            raise ApiError(f"prompt is too long: {error}", code="context_length_exceeded") from None
        except LlmError as error:
            self.engine_error = error
            raise ApiError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from error

        exchanges = []
        for index, reply in enumerate(replies):
            answer = Answer(reply.turn(), reply.reply, _completion(reply, request, index))
            exchanges.append(Exchange(request, answer, parent))
            self._api_messages[exchanges[-1]] = reply.api_message
        return exchanges

    def _api_request(self, request: ChatRequest, parent: Exchange | None) -> LlmRequest:
        # Some APIs want their earlier replies back whole, with fields that the agent has never seen.
        messages = list(request.messages)
        while parent:
            if len(parent.answer.completion.calls) == len(parent.answer.reply.calls):
                messages[len(parent.request.messages)] = self._api_messages[parent]
            parent = parent.parent

        limit = self._settings.max_new_tokens
        return LlmRequest(
            messages,
            self._temperature,
            max_new_tokens=min(request.max_tokens or limit, limit),
            tools=shown_tools(request),
            must_call=request.required_tool or request.tool_choice == "required",
            stop=request.stop,
            schema=request.answer_format,
        )


def _completion(answer: LlmReply, request: ChatRequest, index: int) -> Completion:
    """As under training, a call that is broken or cut off comes as text."""
    reply = answer.reply
    content = reply.content
    calls = reply.calls if request.parallel_calls else reply.calls[:1]
    if any(call.error or answer.cut_off for call in reply.calls):
        content = reply.text
        calls = ()

    answer_id = secrets.token_hex(12)
    return Completion(
        id=answer_id,
        content=content,
        reasoning=reply.reasoning,
        calls=tuple(IssuedCall(f"{answer_id}{at}", call.name, call.arguments) for at, call in enumerate(calls)),
        cut_off=answer.cut_off,
        stop_string=None,  # OpenAI's API does not tell
        prompt_tokens=answer.prompt_tokens,
        output_tokens=answer.output_tokens,
        index=index,
    )
