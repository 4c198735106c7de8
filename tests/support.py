"""Tiny models, a scripted engine and other things that tests share."""

import asyncio
import contextlib
import copy
import functools
import json
import os
import random
import tempfile
import time
from importlib import metadata
from pathlib import Path

import peft
import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from agentrl import Episode, StopReason, Task, Turn
from agentrl.assembly import load_environment
from agentrl.chat.template import Chat
from agentrl.learn import llama, products
from agentrl.learn.lora import LeanLinear, LeanMLP
from agentrl.learn.policy import Policy
from agentrl.rewards.scorer import Scorer
from agentrl.rollout import Rollouts
from agentrl.settings import ComputeSettings, LoraSettings, RewardSettings, RolloutSettings
from agentrl.world import World

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 640
MOE = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.01}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "sliding": ("mistral", {"sliding_window": 5}),
    "mixed_windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16, "head_dim": 16, **MOE}),
    "mixtral": ("mixtral", {"num_local_experts": 4, **MOE}),
    "scaled_logits": ("granite", {"logits_scaling": 2.0}),
    "gpt2": ("gpt2", {}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "softcap": ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 1.0}),
    "alibi": ("bloom", {}),
}


def shared(path):
    if not (found := ROOT.parent / "shared" / path).exists():
        pytest.skip(f"needs the public test data at {found}")
    return found


def real_template(name):
    try:
        return str(metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))
    except metadata.PackageNotFoundError:
        pytest.skip("needs the chat templates of the trl package, which make install adds")


def minimind():
    return transformers.AutoTokenizer.from_pretrained(shared("data/tokenizers/minimind"))


@functools.cache
def _trained_tokenizer():
    texts = [path.read_text() for path in [*sorted(ROOT.glob("tools/*.json")), ROOT / "datasets/tools/heldout.jsonl"]]
    bpe = tokenizers.ByteLevelBPETokenizer()
    controls = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(texts, VOCAB - 6, show_progress=False, special_tokens=controls)
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.add_tokens([f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")])
    return tokenizer


def tiny_tokenizer():
    return copy.deepcopy(_trained_tokenizer())


def save_tiny_model(folder, kind, seed=0):
    model_type, extra = ARCHITECTURES[kind]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    more = {"num_key_value_heads": 2, "max_position_embeddings": 4096, "initializer_range": 0.1}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **tokens, **more, **extra)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def make_policy(folder, rank=4, device="cpu", **compute):
    """With adapters that are not zero, so that leaving them out shows."""
    torch.manual_seed(0)
    policy = Policy(folder, LoraSettings(rank=rank), ComputeSettings(device=device, **compute))
    if rank:
        nudge(policy)
    return policy


@torch.no_grad()
def nudge(policy, size=0.01):
    for parameter in policy.parameters.values():
        parameter += size * torch.randn_like(parameter)


def plain_model(policy):
    """The same weights behind transformers' own eager attention and peft's own adapters."""
    model = copy.deepcopy(policy.model)
    model.set_attn_implementation("eager")
    llama.make_plain(model)
    for module in model.modules():
        if isinstance(module, LeanLinear):
            module.__class__ = peft.tuners.lora.Linear
        if isinstance(module, LeanMLP | products.Linear):
            module.__class__ = type(module).__base__
    return model


def plain_logprobs(model, ids, positions, temperature=1.0):
    ids, positions = torch.tensor(ids, device=model.device), torch.tensor(list(positions), device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0].float()
    return (logits / temperature).log_softmax(-1)[positions - 1, ids[positions]]


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def token_episode(prompt, output, logprobs=None):
    turn = Turn(tuple(prompt), tuple(output), tuple(logprobs or [-6.0] * len(output)), "stop", 0)
    return Episode(Task("t", ()), (), (turn,), StopReason.DONE)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def ask(question="What is 6 times 7?", **fields):
    return Task("t", ({"role": "user", "content": question},), **fields)


class Script:
    """An engine that gives set replies: a text, to which it adds the stop token, a list of ids, or an exception."""

    context, episode = None, contextlib.nullcontext

    def __init__(self, chat, replies):
        self.chat, self.replies, self.requests = chat, iter(replies), []

    async def generate(self, ids, sampling):
        self.requests.append((ids, sampling))
        reply = next(self.replies)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            reply = [*self.chat.codec.encode(reply), self.chat.tokenizer.eos_token_id]
        output = tuple(reply[: sampling.max_new_tokens])
        return Turn(ids, output, (-1.0,) * len(output), "stop" if output[-1] in sampling.stop_ids else "length", 0)

    def rest(self):
        pass


def make_rollouts(tools=(), chat=None, env=None, reward=None, **settings):
    env = env or load_environment("tools")
    limits = RolloutSettings(**{"max_new_tokens": 400, "thinking": 0, **settings})
    scorer = Scorer(env.rewards, reward or RewardSettings(), step_rewards=env.step_rewards)
    return Rollouts({"": World(lambda: env(tools), scorer)}, chat or Chat(tiny_tokenizer()), limits)


def play(rollouts, replies, task=None):
    """One scored episode in which the model says `replies`."""
    return asyncio.run(rollouts.sample(Script(rollouts.chat, replies), [task or ask()], 1, "seed"))[0][0]


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


# Rewards vary even for a random model, so every step changes the weights.
TOY_ENV = """
from agentrl import Environment, Observation, Step

def low_ids(episodes):
    return [sum(0.98**token for token in e.turns[0].output_ids) / 6 for e in episodes]

class Toy(Environment):
    rewards = (low_ids,)

    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        return Step(done=True)
"""


def toy_flags(folder, model, steps=3):
    """Flags for a run of a few seconds."""
    (folder / "toy.py").write_text(TOY_ENV)
    data = write_rows(
        folder / "tasks.jsonl", [{"messages": [{"role": "user", "content": f"Say {i}"}]} for i in range(4)]
    )
    flags = {"env": folder / "toy.py", "model": model, "data": data, "eval.data": data, "out": folder / "run"}
    flags |= {"steps": steps, "batch": 2, "group": 4, "warm_start.steps": 0, "rollout.max_new_tokens": 6}
    return ["train", *(f"--{name}={value}" for name, value in flags.items()), "--optim.lr=0.01", "--compute.device=cpu"]


def random_data(count, prefix=5):
    """The fields of some data with a common prefix. Their targets are not their next tokens."""
    rng, rows = random.Random(0), []
    start = rng.choices(range(VOCAB), k=prefix)
    for _ in range(count):
        tokens = start + rng.choices(range(VOCAB), k=rng.randint(1, 9))
        ranges = {"weights": (0, 2), "logprobs": (-8.5, -5.5), "advantages": (-1, 1)}
        numbers = {name: [rng.uniform(*span) for _ in tokens] for name, span in ranges.items()}
        rows.append({"tokens": tokens, "targets": rng.choices(range(VOCAB), k=len(tokens)), **numbers})
    return rows


def naive_loss(adapter, rows, name, clip=None):
    """The summed loss, the log-probs and the gradients of a saved adapter, row by row through peft."""
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()
    total, logprobs = 0.0, []
    for row in rows:
        x = {key: torch.tensor(values) for key, values in row.items()}
        now = -torch.nn.functional.cross_entropy(model(x["tokens"][None]).logits[0], x["targets"], reduction="none")
        ratio, advantages = (now - x["logprobs"]).exp(), x["advantages"]
        gain = {
            "cross_entropy": now,
            "importance_sampling": ratio * advantages,
            "ppo": torch.min(ratio * advantages, ratio.clamp(*clip or (0.8, 1.2)) * advantages),
            "cispo": ratio.detach().clamp(*clip or (0, 5)) * advantages * now,
        }[name]
        (loss := -(x["weights"] * gain).sum()).backward()
        total, logprobs = total + loss.item(), [*logprobs, now.tolist()]
    return total, logprobs, gradients(model)


def saved_gradients(folder):
    """After a step with a beta1 of 0, Adam's mean is the gradient."""
    state = load_file(folder / "trainer/state.safetensors")
    return {key.removeprefix("adam/exp_avg/"): value for key, value in state.items() if "/exp_avg/" in key}


def require(present, advice):
    """CI installs everything, so there a missing part is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)


@contextlib.contextmanager
def readable_file(name="file", text="kept"):
    """Any user may read, write and run it, so only a sandbox's walls can keep a program from it."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, name)).write_text(text)
        for path in (file, file.parent):
            path.chmod(0o777)
        yield file
