"""What every engine must do: the local one, and real SGLang and vLLM servers that agentrl starts on the CPU."""

import asyncio
import contextlib
import os
import signal

import psutil
import pytest
import torch

from agentrl.chat.masks import Grammars
from agentrl.config.parsing import parse_config
from agentrl.engines.backends import backend_of
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.engine import LocalEngine
from agentrl.engines.remote.opening import open_remote_engine
from agentrl.errors import RunError
from tests.helpers.grammars import SHORT_JSON, WORDS, masked_distributions
from tests.helpers.models import make_policy, nudge, plain_logprobs, plain_model, tiny_tokenizer
from tests.helpers.processes import wait_until
from tests.helpers.servers import listening_addresses, server_python, servers_of

MAX_TOKENS = 2048
END_OF_TURN = 2
SHORT = (5, 6, 7)
LONG = tuple(range(10, 410))  # over three of vLLM's cache blocks

# The engine, how weights are sent, and the LoRA rank. At rank 0 an update changes the embeddings, and so the tied head.
SETUPS = ["local-none-0", "sglang-disk-0", "vllm-disk-0", "vllm-adapter-4"]


class Bench:
    """An engine, and the plain model of each version of the weights that it was given."""

    def __init__(self, engine, policy, run):
        self.engine = engine
        self.policy = policy
        self.run = run
        self.models = []

    async def update(self):
        nudge(self.policy, 0.03)
        self.models.append(plain_model(self.policy))
        await self.engine.update_weights(self.policy, len(self.models) - 1)

    async def generate(self, prompt, tokens=4, temperature=0.7, stop=(END_OF_TURN,), seed=0, **extras):
        return await self.engine.generate(prompt, SamplingParams(temperature, tokens, frozenset(stop), seed, **extras))

    def generate_all(self, prompts, **options):
        async def gather():
            return await asyncio.gather(*(self.generate(ids, seed=seed, **options) for seed, ids in enumerate(prompts)))

        return self.run(gather())

    def gap(self, turn, temperature=0.7, version=None):
        """How far the turn's log-probs are from those of the weights that it names."""
        model = self.models[turn.policy_version if version is None else version]
        ids = turn.prompt_ids + turn.output_ids
        expected = plain_logprobs(model, ids, range(len(turn.prompt_ids), len(ids)), temperature).tolist()
        return max(abs(ours - theirs) for ours, theirs in zip(expected, turn.logprobs, strict=True))

    def prompt_of_a_long_reply(self, tokens):
        """A prompt whose greedy reply does not end by itself so soon."""
        prompts = [(*SHORT, last) for last in range(10, 18)]
        turns = self.generate_all(prompts, tokens=tokens, temperature=0)
        return next(turn.prompt_ids for turn in turns if turn.finish == "length")


@pytest.fixture(scope="module", params=SETUPS)
def bench(request, tiny, tmp_path_factory):
    name, weights, rank = request.param.split("-")
    policy = make_policy(tiny("tied"), rank=int(rank))
    for parameter_name, parameter in policy.parameters.items():
        if "lora_B" in parameter_name:
            parameter.detach().zero_()  # an engine is opened on the untrained policy

    with contextlib.ExitStack() as stack:
        run = stack.enter_context(asyncio.Runner()).run
        if name == "local":
            engine = LocalEngine(parse_config([]).local)
        else:
            server_python(name)
            flags = [f"--engine={name}", f"--{name}.weights={weights}", f"--{name}.take_turns=true"]
            config = parse_config([*flags, f"--lora.rank={rank}"])
            folder = tmp_path_factory.mktemp(name)
            tokenizer = tiny_tokenizer() if weights == "disk" else None  # as in a run with an agent, and in one without
            engine = stack.enter_context(
                open_remote_engine(backend_of(config), policy, MAX_TOKENS, folder, tokenizer=tokenizer)
            )
        bench = Bench(engine, policy, run)
        bench.takes_grammars = weights != "adapter"
        run(bench.update())
        yield bench


def server_processes():
    """All processes of the started server. The local engine has none."""
    return [process for server in servers_of(os.getpid()) for process in (server, *server.children(recursive=True))]


@pytest.mark.parametrize("temperature", [0.4, 1.0, 1.5])
def test_log_probs_are_after_temperature(bench, temperature):
    turns = bench.generate_all([SHORT] * 6 + [LONG], temperature=temperature)

    assert max(bench.gap(turn, temperature) for turn in turns) < 1e-3
    assert len({turn.output_ids for turn in turns[:6]}) > 1


def test_a_greedy_reply_has_log_probs_at_temperature_one_even_beside_a_sampled_one(bench):
    async def both():
        return await asyncio.gather(bench.generate(SHORT, 8, temperature=0), bench.generate(SHORT, 8, temperature=0.4))

    greedy, sampled = bench.run(both())

    assert bench.gap(greedy, 1.0) < 1e-3
    assert bench.gap(sampled, 0.4) < 1e-3
    assert bench.run(bench.generate(SHORT, 8, temperature=0, seed=9)).output_ids == greedy.output_ids


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_log_probs_under_a_grammar_are_among_the_tokens_that_it_allows(bench, temperature):
    grammars = Grammars(tiny_tokenizer())
    choices = [grammars.compile(SHORT_JSON), grammars.compile(WORDS), None] * 2

    async def all_at_once():
        options = [{"seed": seed, "grammar": grammar, "top_logprobs": 3} for seed, grammar in enumerate(choices)]
        return await asyncio.gather(
            *(bench.generate(SHORT, 50 if each["grammar"] else 4, temperature, **each) for each in options)
        )

    if not bench.takes_grammars:
        with pytest.raises(RunError, match=r"must be started with .* and without --skip-tokenizer-init"):
            bench.run(bench.generate(SHORT, grammar=choices[0]))
        return

    for turn, grammar in zip(bench.run(all_at_once()), choices, strict=True):
        assert turn.grammar == (grammar and grammar.text)
        assert not grammar or (turn.finish == "stop" and None not in grammar.masks(turn.output_ids))
        with torch.no_grad():
            expected = masked_distributions(bench.models[turn.policy_version], turn, temperature or 1.0)
        for row, token, logprob, top in zip(expected, turn.output_ids, turn.logprobs, turn.top_logprobs, strict=True):
            assert logprob == pytest.approx(float(row[token]), abs=1e-3)
            likeliest = [value for value in row.topk(3).values.tolist() if value > -torch.inf]
            assert [value for _, value in top] == pytest.approx(likeliest, abs=1e-3)
            assert [float(row[other]) for other, _ in top] == pytest.approx(likeliest, abs=1e-3)


def test_a_reply_is_reported_as_it_grows(bench):
    seen = []
    turn = bench.run(bench.generate(bench.prompt_of_a_long_reply(80), 80, 0, on_progress=seen.append, top_logprobs=1))

    assert (len(turn.output_ids), len(turn.top_logprobs), turn.finish) == (80, 80, "length")
    assert bench.gap(turn, 1.0) < 1e-3
    assert seen and len(seen[0].output_ids) < 80
    for part in seen:
        length = len(part.output_ids)
        assert (part.output_ids, part.logprobs) == (turn.output_ids[:length], turn.logprobs[:length])


def test_a_stop_token_ends_the_reply_and_is_kept(bench):
    whole = bench.run(bench.generate(bench.prompt_of_a_long_reply(6), 6, temperature=0))
    stop = whole.output_ids[3]

    turn = bench.run(bench.generate(whole.prompt_ids, 6, temperature=0, stop=(stop, END_OF_TURN)))

    assert turn.finish == "stop"
    assert turn.output_ids == whole.output_ids[: whole.output_ids.index(stop) + 1]
    assert bench.gap(turn, 1.0) < 1e-3


def test_a_stop_token_in_the_last_allowed_place_is_a_stop(bench):
    first = bench.run(bench.generate(SHORT, 1, temperature=0)).output_ids

    assert bench.run(bench.generate(SHORT, 1, temperature=0, stop=first)).finish == "stop"


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_reply_ends_at_its_limit(bench, tokens):
    turn = bench.run(bench.generate(bench.prompt_of_a_long_reply(5), tokens, temperature=0))

    assert (len(turn.output_ids), turn.finish) == (tokens, "length")


def test_an_episode_can_use_all_its_tokens(bench):
    assert (bench.engine.context or MAX_TOKENS) >= MAX_TOKENS
    prompt = (LONG * 6)[: MAX_TOKENS - 2]

    turns = bench.generate_all([prompt] * 3, tokens=2)

    assert max(len(turn.output_ids) for turn in turns) == 2
    assert max(bench.gap(turn) for turn in turns) < 1e-3


def test_cached_prompts_are_computed_anew_after_each_update(bench):
    for _ in range(2):
        bench.generate_all([LONG] * 2)
        bench.run(bench.update())
        turns = bench.generate_all([LONG, (*LONG, 8, 9)])

        assert {turn.policy_version for turn in turns} == {len(bench.models) - 1}
        assert max(bench.gap(turn) for turn in turns) < 1e-3
        assert min(bench.gap(turn, version=turn.policy_version - 1) for turn in turns) > 1e-2


def test_many_long_seeded_prompts_at_once(bench):
    turns = bench.generate_all([(first, *LONG) for first in range(3, 27)])

    assert max(bench.gap(turn) for turn in turns) < 1e-3


def test_an_update_waits_for_the_replies_under_way(bench):
    old = len(bench.models) - 1

    async def overlap():
        running = [asyncio.create_task(bench.generate(LONG, 60, seed=seed)) for seed in range(4)]
        await asyncio.sleep(0)
        if bench.engine.remote:  # the local engine reads the trainer's own weights, so they can't change under it
            nudge(bench.policy, 0.03)
        bench.models.append(plain_model(bench.policy))
        await bench.engine.update_weights(bench.policy, old + 1)

        assert all(task.done() for task in running)
        return [task.result() for task in running], await bench.generate(LONG)

    earlier, later = bench.run(overlap())

    assert [turn.policy_version for turn in [*earlier, later]] == [old] * 4 + [old + 1]
    assert max(bench.gap(turn) for turn in [*earlier, later]) < 1e-3


def test_cancelled_requests_are_dropped_and_the_others_go_on(bench):
    async def cancel_some():
        doomed = [asyncio.create_task(bench.generate((5, first), 2000, stop=())) for first in range(10, 26)]
        await bench.generate(SHORT)  # by now they are under way
        kept = asyncio.create_task(bench.generate(LONG))
        assert not all(task.done() for task in doomed)
        for task in doomed:
            task.cancel()
        await asyncio.gather(*doomed, return_exceptions=True)
        return await kept

    assert bench.gap(bench.run(cancel_some())) < 1e-3
    bench.run(bench.update())
    assert bench.gap(bench.run(bench.generate(LONG))) < 1e-3


def test_it_samples_again_after_giving_up_its_memory(bench):
    bench.engine.idle()
    bench.engine.release_memory()
    bench.run(bench.update())

    assert bench.gap(bench.run(bench.generate(LONG))) < 1e-3


def test_a_server_listens_only_on_loopback_and_leaves_the_cores_alone_when_idle(bench):
    processes = server_processes()

    assert listening_addresses(processes) == ({"127.0.0.1"} if bench.engine.remote else set())
    wait_until(lambda: all(process.cpu_percent(0.5) < 25 for process in processes))


def test_replies_outlive_a_server_that_is_killed_under_them(bench):
    async def kill_in_mid_reply():
        running = [asyncio.create_task(bench.generate(LONG, 100, seed=seed)) for seed in range(4)]
        await bench.generate(SHORT, 1)
        for server in servers_of(os.getpid()):
            os.killpg(server.pid, signal.SIGKILL)
        return await asyncio.gather(*running)

    before = server_processes()
    turns = bench.run(kill_in_mid_reply())

    assert max(bench.gap(turn) for turn in turns) < 1e-3
    assert {turn.policy_version for turn in turns} == {len(bench.models) - 1}
    assert bool(server_processes()) == bench.engine.remote
    assert not set(before) & set(psutil.Process().children(recursive=True))
