"""An agent's endpoint without its server, in front of a scripted model."""

import asyncio
import json

from agentrl import StopReason
from agentrl.chat.template import Chat
from agentrl.config.settings import RolloutSettings
from agentrl.rollout.agents.branches import to_episode
from agentrl.rollout.agents.session import PolicySession
from agentrl.rollout.chat_api import routes
from agentrl.rollout.sources import Aid, EngineSource, Framing
from tests.helpers.episodes import Script, ask
from tests.helpers.models import tiny_tokenizer

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


class Client:
    """Sends requests to a session whose model says `replies`."""

    def __init__(self, *replies, chat=None, **limits):
        self.chat = chat or Chat(tiny_tokenizer())
        self.streamed = []  # what was written to the client, write by write
        self.engine = Script(self.chat, replies)
        settings = RolloutSettings(**{"turns": 9, "max_new_tokens": 400, "max_tokens": 9000, **limits})
        self.session = PolicySession(EngineSource(Framing(ask(), self.chat, settings, seed="seed"), self, 1.0, Aid()))

    async def generate(self, ids, sampling):
        await asyncio.sleep(0.01)
        return await self.engine.generate(ids, sampling)

    def send(self, body, path=CHAT):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        return routes.answer("POST", path, raw, "m", self.session, self.receive)

    async def receive(self, data):
        self.streamed.append(data)

    def events(self, body, path=CHAT):
        """The data of each event of the request's stream."""
        self.streamed.clear()
        assert asyncio.run(self.send(body | {"stream": True}, path)) is None
        lines = b"".join(self.streamed).split(b"\n")
        return [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]

    def post(self, body, path=CHAT):
        answer = asyncio.run(self.send(body, path))
        return answer.status, json.loads(answer.body)

    def say(self, *messages, **fields):
        status, body = self.post({"messages": messages, **fields})
        assert status == 200, body
        return body["choices"][0]["message"]

    def episode(self):
        return to_episode(ask(), self.session.exchanges, StopReason.DONE)

    def sampled_texts(self):
        """For each branch, the text of the tokens that would be trained on."""
        texts = []
        for branch in self.episode().branches:
            text = self.chat.codec.decode([branch.ids[position] for position in branch.positions])
            texts.append(text.replace(self.chat.tokenizer.eos_token, "|"))
        return texts


def user(text):
    return {"role": "user", "content": text}
