"""An agent in this process that builds a client without our address. The public API is a mock on loopback."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentrl import Endpoint
from agentrl.rollout.agents.in_process import AgentObject
from tests.helpers.chat_api import chat_api
from tests.helpers.episodes import ask

NAMES = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")


@pytest.fixture
def public(monkeypatch):
    with chat_api(lambda body: "Hi.") as api:
        for name in NAMES:
            monkeypatch.setenv(name, api.url)
        monkeypatch.setenv("OPENAI_API_KEY", "made-up")
        yield api


def play(agent):
    async def main():
        program = AgentObject(agent, 300)
        await program.start()
        try:
            return await program.run(ask(), Endpoint("unused", "key", "model"), asyncio.shield)
        finally:
            await program.close()

    return asyncio.run(main())


def addresses():
    return [os.getenv(name) for name in NAMES]


@pytest.mark.parametrize("is_async", [False, True])
def test_only_the_agent_with_its_threads_and_programs_sees_no_address(public, is_async):
    def state():
        return dict(os.environ), type(os.environ), threading.Thread.start, subprocess.Popen.__init__

    def agent(task, llm):
        with ThreadPoolExecutor(1) as own_thread:
            seen = addresses() + own_thread.submit(addresses).result() + [os.environ.copy()[NAMES[0]]]
        script = "import os, sys; print(*map(os.getenv, sys.argv[1:]))"
        seen += subprocess.check_output([sys.executable, "-c", script, *NAMES], text=True).split()
        os.environ[NAMES[0]] = llm.base_url
        return {"seen": seen, "set": addresses()[0], "elsewhere": users_thread.submit(addresses).result()}

    async def async_agent(task, llm):
        return await asyncio.to_thread(agent, task, llm)

    before = state()
    with ThreadPoolExecutor(1) as users_thread:
        users_thread.submit(addresses).result()
        result = play(async_agent if is_async else agent)

    assert [address.partition(":")[0] for address in result["seen"]] == ["nowhere"] * 7
    assert (result["set"], result["elsewhere"]) == ("unused", [public.url] * 2)
    assert state() == before


def test_the_real_client_sends_nothing_and_works_again_afterwards(public, monkeypatch):
    openai = pytest.importorskip("openai")
    monkeypatch.setattr(openai, "max_retries", 0)
    monkeypatch.setattr(openai, "_client", None)
    request = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}

    def agent(task, llm):
        for client in (openai.OpenAI(max_retries=0), openai):
            with pytest.raises(openai.APIConnectionError):
                client.chat.completions.create(**request)
        return 1

    assert play(agent) == 1
    assert public.bodies == []
    assert openai.chat.completions.create(**request).choices[0].message.content == "Hi."
