"""How chat requests share the served model."""

import asyncio
import contextlib
import dataclasses

import pytest

from agentrl.api.backbone import Backbone
from agentrl.api.tinker_server.chat import ChatRoutes
from agentrl.api.tinker_server.worker import ModelWorker, WorkItem
from agentrl.config.settings import ComputeSettings
from agentrl.rollout.chat_api.requests import ChatRequest

SHORT = ChatRequest([{"role": "user", "content": "Go."}], [], max_tokens=2)
LONG = dataclasses.replace(SHORT, max_tokens=99, seed=0)


@pytest.fixture
def served(tiny, monkeypatch):
    """The routes and their worker. A long reply is sampled again and again, until its client hangs up."""
    backbone = Backbone(str(tiny()), ComputeSettings(), 512)
    generate = backbone.engine.generate

    async def endless(ids, sampling):
        turn = await generate(ids, sampling)
        while sampling.max_new_tokens == LONG.max_tokens and not sampling.ends(()):
            turn = await generate(ids, sampling)
        return turn

    monkeypatch.setattr(backbone.engine, "generate", endless)
    with contextlib.closing(ModelWorker(8, 0, 8)) as worker:
        yield ChatRoutes(backbone, "m", None, worker), worker


def test_a_request_does_not_wait_for_a_long_one_and_other_work_waits_only_until_that_is_given_up(served):
    routes, worker = served

    async def main():
        has_begun = asyncio.Event()
        long = asyncio.create_task(routes.complete(LONG, lambda _: has_begun.set()))
        await has_begun.wait()
        [short] = await routes.complete(SHORT)
        assert short.output_tokens <= 2 and not long.done()

        order = []
        other = worker.submit(WorkItem(lambda _: [order.append("other") or {}]))
        later = asyncio.create_task(routes.complete(SHORT))
        await asyncio.sleep(0.05)
        assert not other.done() and not later.done()
        long.cancel()
        await later
        assert order == ["other"]

    asyncio.run(main())
