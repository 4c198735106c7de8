"""Seeded random runs, stored as real ones are, with all that the pages must be able to show."""

import dataclasses
import math
import random
import zlib

from agentrl import Call, Episode, Reply, StopReason, Task, Turn
from agentrl.algorithms.advantages import estimate_advantages
from agentrl.config.settings import LossSettings
from agentrl.runs.episodes import encode
from agentrl.runs.monitor.metrics import aid_metrics, episode_metrics
from agentrl.runs.records import episode_file
from agentrl.system.files.atomic import write_lines
from agentrl.training.evaluation.report import held_out_metrics
from tests.helpers.replays import HOSTILE

# The first says whether an episode succeeded, the second has answers, and the third is an agent that returns a number.
ENVS = ("shop", "sums", "coder")
TOOLS = tuple({"type": "function", "function": {"name": name}} for name in ("search", "pay", "bash", "write_file"))
ERRORS = ('{"error": "no shelf 12 in \'Lyon\'"}', "Error: card declined")
SENTENCE = "the order test file cart is was fails passes item price of a in and returns line total not 7 42 🦊 größe"
WORDS = SENTENCE.split()


def write_generated_run(path, seed=0, steps=2, groups=3, size=4, turns=5, held_out=6, envs=ENVS, every=None):
    """The policy gets better from step to step. Returns the episodes by their ids."""
    rng = random.Random(seed)
    episodes = {}
    lines = []

    def play(phase, step, numbers, members):
        skill = 0.15 + 0.7 * step / steps
        tasks = [_task(envs[number % len(envs)], number // len(envs)) for number in numbers]
        played = [[_episode(rng, task, skill, turns, phase == "train") for _ in range(members)] for task in tasks]
        advantages = estimate_advantages(played, LossSettings(advantage="group")) if phase == "train" else None
        write_lines(episode_file(path, phase, step), encode(played, advantages, f"{phase}-{step}"))
        for number, group in enumerate(played):
            episodes.update({f"{phase}-{step}-{number}-{member}": each for member, each in enumerate(group)})
        return played

    for step in range(steps + 1):
        if step:
            played = play("train", step, range(groups), size)
            update = {"lr": rng.uniform(1e-5, 1e-3), "update_kl": rng.random() / 10, "entropy": rng.uniform(0.5, 0.7)}
            metrics = episode_metrics(played, groups * size) | aid_metrics(played) | update
            lines.append({"phase": "train", "step": step, "seconds": 2.0, "logprob_gap": 0.0, **metrics})
        if held_out and step % (every or steps) == 0:
            metrics = held_out_metrics(play("eval", step, range(held_out), 1))
            lines.append({"phase": "eval", "step": step, "seconds": 1.0, **metrics})

    write_lines(path / "metrics.jsonl", lines)
    write_lines(path / "run.json", [{"version": 2, "finished": steps}])
    (path / "config.yaml").write_text("{}")
    return episodes


def _task(env, number):
    """The environments' tasks have the same ids."""
    messages = ({"role": "system", "content": f"You work in {env}."}, {"role": "user", "content": f"Do job {number}."})
    return Task(str(number), messages, answers=(str(100 + number),) if env == "sums" else (), env=env)


def _text(rng):
    kind = rng.random()
    if kind < 0.04:
        return HOSTILE
    lines = rng.randint(20, 60) if kind < 0.12 else 1
    return "\n".join(" ".join(rng.choices(WORDS, k=rng.randint(2, 12))) for _ in range(lines))


def _ids(*texts):
    return tuple(zlib.crc32(word.encode()) % 1000 for text in texts for word in text.split()[:40])


def _branch(rng, task, messages, turns, answer):
    """Calls and their results, and then the answer, a call that is cut off, or no more turns."""
    messages = list(messages)
    stop = rng.choices([StopReason.DONE, StopReason.LENGTH, StopReason.TURNS], [6, 1, task.env != "coder"])[0]
    ids = _ids(*(message["content"] for message in messages))
    replies, sampled, rewards = [], [], []
    for left in reversed(range(rng.randint(max(1, turns // 2), turns))):
        if left or stop is StopReason.TURNS:
            name = rng.choice(["search", "pay", "bash"])
            calls = (Call(name, {"query": _text(rng), "limit": rng.choice([2, "2", 2.0, 2**60])}),)
            reply = Reply(rng.choice(["", _text(rng)]), calls, rng.choice([None, _text(rng)]), f"calls {name}")
            results = [{"role": "tool", "name": name, "content": rng.choice([*ERRORS, *[_text(rng)] * 9])}]
        elif stop is StopReason.LENGTH:
            written = '<tool_call>\n{"name": "write_file", "arguments": {"text": "' + _text(rng)
            reply, results = Reply("", (Call("", {}, "malformed call: it ends early"),), text=written), []
        else:
            reply, results = Reply(answer, text=answer), []

        output = _ids(reply.content, reply.text)
        finish = "length" if stop is StopReason.LENGTH and not left else "stop"
        sampled.append(Turn(ids, output, tuple(-round(rng.random(), 4) for _ in output), finish, 0))
        ids += output + _ids(*(result["content"] for result in results))
        replies.append(reply)
        rewards.append({"cost": -rng.random() / 100} if task.env == "shop" and results else {})
        messages += [reply.message(), *results]
    return Episode(
        task, tuple(messages), tuple(sampled), stop, replies=tuple(replies), tools=TOOLS, turn_rewards=tuple(rewards)
    )


def _episode(rng, task, skill, turns, may_have_hint):
    is_right = rng.random() < skill
    answer = f"It is {task.answers[0] if is_right else 3}." if task.answers else _text(rng)
    episode = _branch(rng, task, task.messages, turns, answer)
    is_right = is_right and episode.stop is StopReason.DONE

    if task.env == "shop":
        cost = math.fsum(earned.get("cost", 0) for earned in episode.turn_rewards)
        fields = {"rewards": {"cost": cost, "judge": is_right * rng.random()}, "reasons": {"judge": _text(rng)}}
        fields |= {"success": is_right, "state": {"cart": [rng.randint(1, 9)]}}
        fields["hint"] = "Pay last." if may_have_hint and rng.random() < 0.15 else None
    elif task.env == "sums":
        fields = {"rewards": {"answer": 2.5 * is_right, "unfinished": -0.5 * (episode.stop is not StopReason.DONE)}}
    else:
        earlier = []
        for number in range(rng.randint(0, 2)):  # it summarises its history, and goes on
            earlier.append(episode)
            summary = {"role": "user", "content": f"Summary {number + 1}: {_text(rng)}"}
            episode = _branch(rng, task, [*task.messages, summary], turns, answer)
        fields = {"rewards": {"agent": float(is_right)}, "earlier_branches": tuple(earlier)}
    return dataclasses.replace(episode, reward=math.fsum(fields["rewards"].values()), **fields)
