"""What `agentrl chat` shows and remembers."""

import asyncio

from agentrl import Tool
from agentrl.rollout.conversation import Conversation
from agentrl.tools.state import current_state
from tests.helpers.episodes import Script, call, make_runner


def test_messages_and_the_tools_state_last_until_it_starts_over(caplog):
    async def count(arguments):
        state = current_state().values
        state["count"] = state.get("count", 0) + 1
        return state["count"]

    runner = make_runner(max_new_tokens=60, max_tokens=600)
    engine = Script(runner.chat, [call("count"), "One.", call("count"), "§" * 99, call("count"), "One."])
    conversation = Conversation(runner, engine, [Tool("count", "", {"type": "object"}, count)], None, greedy=True)

    def say(text):
        shown = []
        asyncio.run(conversation.say(text, shown.append))
        return [message["content"][:4] for message in shown]

    assert say("Count.") == ["", "1", "One."]
    assert say("Again.") == ["", "2", "§§§§"]
    assert "One." in runner.chat.codec.decode(engine.requests[-1][0])
    assert "cut off" in caplog.text

    assert say("§" * 600) == []
    assert "The conversation is full" in caplog.text
    conversation.start_over()
    assert say("Count.") == ["", "1", "One."]
