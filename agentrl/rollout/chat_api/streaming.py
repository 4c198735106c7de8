"""Sends replies as server-sent events while they are sampled."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from agentrl.rollout.chat_api.requests import ApiError, ChatModel, ChatRequest, Completion, Event, EventWriter, Growth
from agentrl.system.files import strict_json

Send = Callable[[bytes], Awaitable[None]]


async def stream(model: ChatModel, request: ChatRequest, writer: EventWriter, send: Send) -> None:
    """Sends nothing before the first token, so that a refusal is still raised, and gets its HTTP status.

    A slow client holds up no sampling. It gets longer pieces.
    """
    untold: dict[int, Completion] = {}  # both by index
    told: dict[int, Completion] = {}
    has_news = asyncio.Event()

    def listen(completion: Completion) -> None:
        untold[completion.index] = completion
        has_news.set()

    def grown(completions: Iterable[Completion]) -> list[Event]:
        events: list[Event] = []
        for completion in completions:
            events += writer.grow(_growth(told.get(completion.index), completion))
            told[completion.index] = completion
        untold.clear()
        return events

    finished = asyncio.ensure_future(model.complete(request, listen))
    finished.add_done_callback(lambda _: has_news.set())
    try:
        while await has_news.wait() and not finished.done():
            has_news.clear()
            await _send_events(grown(untold.values()), send)
        completions = finished.result()
        await _send_events([*grown(completions), *writer.end(completions)], send)
    except ApiError as error:
        if not told:
            raise
        await _send_events(writer.fail(error), send)
    finally:
        finished.cancel()


def _growth(before: Completion | None, now: Completion) -> Growth:
    reasoning, logprobs = now.reasoning or "", now.logprobs or ()
    if before is None:
        return Growth(now, reasoning, now.content, logprobs, is_first=True)
    return Growth(
        completion=now,
        reasoning=reasoning[len(before.reasoning or "") :],
        content=now.content[len(before.content) :],
        logprobs=logprobs[len(before.logprobs or ()) :],
        is_first=False,
    )


async def _send_events(events: Iterable[Event], send: Send) -> None:
    lines = []
    for event in events:
        if event.name:
            lines.append(f"event: {event.name}\n")
        lines.append(f"data: {event.data if isinstance(event.data, str) else strict_json.dumps(event.data)}\n\n")
    if lines:
        await send("".join(lines).encode(errors="replace"))
