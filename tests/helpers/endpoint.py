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


class Client:
    """Sends requests to a session whose model says `replies`."""

    def __init__(self, *replies, **limits):
        self.chat = Chat(tiny_tokenizer())
        self.engine = Script(self.chat, replies)
        settings = RolloutSettings(**{"turns": 9, "max_new_tokens": 400, "max_tokens": 9000, **limits})
        self.session = PolicySession(EngineSource(Framing(ask(), self.chat, settings, seed="seed"), self, 1.0, Aid()))

    async def generate(self, ids, sampling):
        await asyncio.sleep(0.01)
        return await self.engine.generate(ids, sampling)

    def send(self, body, path=CHAT):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        return routes.answer("POST", path, raw, "m", self.session)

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
