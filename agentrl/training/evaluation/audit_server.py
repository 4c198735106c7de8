"""Checks that a deployed server gives the prompts and the calls of training.

Each turn of some held-out episodes is sent to the server with the history that it had in training. So no tool is run,
and one difference does not lead to others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from agentrl.chat.parse import parse_reply
from agentrl.chat.template import Chat
from agentrl.config.llms import ApiSettings
from agentrl.engines.remote.transport import open_session
from agentrl.episode import Episode, Message, Reply, Turn, reply_places
from agentrl.errors import InputError
from agentrl.model.tree.trie import common_prefix
from agentrl.training.evaluation.audit_client import Answered, AuditedServer, Prompt, ServerFault

_SHOWN_BEFORE = 40  # characters, around the first that differs
_SHOWN_AFTER = 80
_SHOWN_REPLY = 300
_SPARE_TOKENS = 64  # by which the server's reply may be longer than that of training


class Difference(NamedTuple):
    """One place where the server is not as training was."""

    place: str
    what: str
    training: str = ""
    server: str = ""


@dataclass
class ServerFindings:
    """The outcome of the audit of a server."""

    model: str
    turns: int = 0
    same_prompts: int = 0
    same_calls: int = 0
    compared: str = ""  # how the prompts were, if at all
    faults: list[Difference] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _Request(NamedTuple):
    place: str
    episode: Episode
    history: Sequence[Message]
    turn: Turn
    reply: Reply


async def find_model(settings: ApiSettings, likely_names: Sequence[str]) -> str:
    """The name of the only model that the server has, or else of the one with a likely name."""
    async with open_session(settings.url or "") as session:
        served = await AuditedServer(session, settings).list_models()
    fitting = [name for name in served if len(served) == 1 or name.removesuffix(":latest") in likely_names]
    if not fitting:
        raise InputError(f"pass --name with one of the server's models: {', '.join(served) or 'it has none'}")
    return fitting[0]


async def audit_server(chat: Chat, episodes: Sequence[Episode], settings: ApiSettings, model: str) -> ServerFindings:
    """`episodes` were played greedily by the model that the server should hold under the name `model`."""
    findings = ServerFindings(model)
    async with open_session(settings.url or "") as session:
        server = AuditedServer(session, settings)
        for request in _requests(episodes):
            findings.turns += 1
            room = len(request.turn.output_ids) + _SPARE_TOKENS
            try:
                answered = await server.ask(model, request.history, request.episode.tools, room)
            except ServerFault as fault:
                findings.faults.append(Difference(request.place, str(fault)))
                continue
            _compare(chat, request, answered, findings)

    if server.prompt_route:
        findings.compared += f", from {server.prompt_route}"
    findings.notes = list(dict.fromkeys(findings.notes))
    if not any(episode.calls for episode in episodes):
        findings.notes.append("The model made no call in these tasks, so the parsing of calls was not tried.")
    return findings


def _requests(episodes: Sequence[Episode]) -> Iterator[_Request]:
    for episode in episodes:
        turns = zip(reply_places(episode), episode.turns, episode.replies, strict=True)
        for number, (index, turn, reply) in enumerate(turns, 1):
            if turn.finish == "length" or turn.grammar or any(call.error for call in reply.calls):
                break  # no client could send the rest
            yield _Request(f"task {episode.task.id}, turn {number}", episode, episode.messages[:index], turn, reply)


def _compare(chat: Chat, request: _Request, answered: Answered, findings: ServerFindings) -> None:
    tools = request.episode.tools
    thinking = any(reply.reasoning for reply in request.episode.replies)
    rendered = chat.prompt_ids(request.history, tools, thinking)
    count = answered.answer.prompt_tokens

    if isinstance(answered.prompt, tuple):
        findings.compared = "token by token"
    elif answered.prompt:
        findings.compared = "as text"
        findings.notes.append("The server shows its prompts as text, so its tokenizer was not compared.")
    elif count:
        findings.compared = "by their length alone"
        findings.notes.append("The server does not show its prompts. A change that keeps their length is not seen.")
    else:
        findings.notes.append("The server neither shows its prompts nor counts their tokens.")

    if answered.prompt or count:
        difference = _prompt_difference(chat, request.place, request.turn.prompt_ids, answered.prompt or count)
        if not difference:
            findings.same_prompts += 1
        elif _prompt_difference(chat, request.place, rendered, answered.prompt or count):
            findings.faults.append(difference)
        elif not any(note.startswith("In task") for note in findings.notes):
            findings.notes.append(
                f"In {request.place}, the server's prompt is the template's, but not that of training, which keeps "
                f"earlier replies as they were sampled: {difference.server} against {difference.training}."
            )

    if chat.has_irregular_call(request.turn, tools):
        findings.notes.append(
            "The model writes some calls as only agentrl reads them, such as with a JSON string for the arguments. "
            "More training with loss.respell ends that."
        )
    if answered.answer.reply.calls == request.reply.calls:
        findings.same_calls += 1
    else:
        findings.faults.append(_call_difference(chat, request, answered.answer.reply))


def _prompt_difference(chat: Chat, place: str, ours: tuple[int, ...], theirs: Prompt | int) -> Difference | None:
    """`theirs` may be just a count of tokens."""
    if isinstance(theirs, int):
        lengths = f"{len(ours)} tokens", f"{theirs} tokens"
        return None if theirs == len(ours) else Difference(place, "the prompt has another length", *lengths)

    our_text = chat.codec.decode(ours)
    their_text = theirs if isinstance(theirs, str) else chat.codec.decode(theirs)
    if our_text != their_text:
        at = common_prefix(our_text, their_text)
        shown = [repr(text[max(at - _SHOWN_BEFORE, 0) : at + _SHOWN_AFTER]) for text in (our_text, their_text)]
        return Difference(place, f"the prompt differs after {at} characters", *shown)
    if isinstance(theirs, str) or theirs == ours:
        return None

    at = common_prefix(ours, theirs)
    shown = [repr([chat.codec.decode([token]) for token in ids[at : at + 6]]) for ids in (ours, theirs)]
    return Difference(place, f"the prompt has the same text, but other tokens after {at} of them", *shown)


def _call_difference(chat: Chat, request: _Request, served: Reply) -> Difference:
    unparsed = parse_reply(served.content, syntax=chat.dialect.syntax, tools=request.episode.tools).calls
    if unparsed and not served.calls:
        what = "the server returns a call as text. Start it with its parser of tool calls"
    elif any(call.error for call in served.calls):
        what = "the server returns a call that a client can't read"
    else:
        what = "the calls differ. Check that it holds this model, in the precision of the export"
    shown = [repr((reply.text or reply.content)[:_SHOWN_REPLY]) for reply in (request.reply, served)]
    return Difference(request.place, what, *shown)
