"""Teaches multiplication through the MinT or Tinker client, whichever is installed. It does not import agentrl.

Settings are environment variables, or lines of ./.env. Run it again to go on from the last step.
"""

import importlib
import importlib.util
import itertools
import json
import os
import random
import re
import sys
import time
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean
from typing import Any

DEFAULTS = {
    "BASE_MODEL": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SYSTEM_PROMPT_FILE": str(Path(__file__).with_name("multiply_prompt.txt")),
    "PROGRESS_FILE": "multiply-progress.json",
    "MIN_FACTOR": "10",
    "MAX_FACTOR": "199",
    "STEPS": "30",
    "BATCH": "16",  # problems in a step
    "GROUP": "8",  # samples of each
    "HELD_OUT": "200",  # at most a quarter of all problems
    "MAX_TOKENS": "24",
    "LEARNING_RATE": "3e-4",
    "RANK": "16",
    "SEED": "0",
    "RETRIES": "5",
    "TIMEOUT": "600",  # seconds for one result
    "TINKER_BASE_URL": "http://127.0.0.1:8000",  # left alone, the clients would call a public host
    "TINKER_TELEMETRY": "0",
}
dotenv = Path(".env").read_text("utf-8-sig") if Path(".env").is_file() else ""
found = re.findall(r"""^[ \t]*(?:export +)?(\w+) *= *(["']?)(.*?)\2[ \t]*(?: #.*)?$""", dotenv, re.MULTILINE)
for name, value in (DEFAULTS | {name: value for name, _, value in found}).items():
    os.environ.setdefault(name, os.path.expandvars(value))
for name in ("BASE_URL", "API_KEY"):
    os.environ[f"TINKER_{name}"] = os.environ.get(f"MINT_{name}") or os.environ.get(f"TINKER_{name}", "")
api = importlib.import_module("mint" if importlib.util.find_spec("mint") else "tinker")  # it reads them as it loads

Problem = tuple[int, int]


def setting(name: str) -> int:
    if not os.environ[name].isdecimal():
        sys.exit(f"{name} must be a whole number, not {os.environ[name]!r}")
    return int(os.environ[name])


def problems() -> tuple[list[Problem], list[Problem]]:
    """Those to train on and those held out. No pair of factors is on both sides, in either order."""
    pairs = list(itertools.combinations_with_replacement(range(setting("MIN_FACTOR"), setting("MAX_FACTOR") + 1), 2))
    if not (count := min(setting("HELD_OUT"), len(pairs) // 4)):
        sys.exit("MAX_FACTOR must be at least 2 above MIN_FACTOR, and HELD_OUT at least 1")
    random.Random(0).shuffle(pairs)
    train, held_out = ([*own, *((b, a) for a, b in own if a != b)] for own in (pairs[count:], pairs[:count]))
    return train, held_out[: setting("HELD_OUT")]


def attempts(client: Any, tokenizer: Any, batch: list[Problem], size: int, temperature: float, seed: int) -> list[Any]:
    """For each problem: its prompt, its replies, and their rewards. The last number of a reply is its answer."""
    sampler, pending = client.save_weights_and_get_sampling_client(), []
    system = {"role": "system", "content": Path(os.environ["SYSTEM_PROMPT_FILE"]).read_text("utf-8").strip()}
    for index, (a, b) in enumerate(batch):
        chat = [system, {"role": "user", "content": f"{a} * {b} ="}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, enable_thinking=False)
        prompt = tokenizer.encode(text, add_special_tokens=False)
        params = api.SamplingParams(max_tokens=setting("MAX_TOKENS"), temperature=temperature, seed=seed + index)
        pending.append((prompt, a * b, sampler.sample(api.ModelInput.from_ints(prompt), size, params)))

    def reward(reply: Any, product: int) -> float:
        numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", tokenizer.decode(reply.tokens, skip_special_tokens=True))
        return float(reply.stop_reason == "stop" and bool(numbers) and float(numbers[-1].replace(",", "")) == product)

    groups = [(prompt, product, future.result(setting("TIMEOUT")).sequences) for prompt, product, future in pending]
    return [(prompt, replies, [reward(reply, product) for reply in replies]) for prompt, product, replies in groups]


def datum(prompt: list[int], reply: Any, advantage: float) -> Any:
    tokens, before = [*prompt, *reply.tokens], [0.0] * (len(prompt) - 1)
    inputs = {"target_tokens": tokens[1:], "logprobs": [*before, *reply.logprobs]}
    inputs["advantages"] = before + [advantage] * len(reply.tokens)
    return api.Datum(model_input=api.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def run(progress: dict[str, Any]) -> None:
    """From the last saved step to the end."""
    service, (train, held_out), wait = api.ServiceClient(), problems(), setting("TIMEOUT")
    if progress["state"]:
        client = service.create_training_client_from_state_with_optimizer(progress["state"])
    else:
        client = service.create_lora_training_client(os.environ["BASE_MODEL"], setting("RANK"), setting("SEED"))
    client = client.result(wait) if isinstance(client, Future) else client  # which it is in later clients
    if not (tokenizer := client.get_tokenizer()).chat_template:
        sys.exit("The model has no chat template.")

    def evaluate() -> None:
        accuracy = fmean(rewards[0] for *_, rewards in attempts(client, tokenizer, held_out, 1, 0.0, 0))
        print(json.dumps({"step": progress["step"], "held_out": len(held_out), "accuracy": accuracy}), flush=True)

    if not progress["step"]:
        evaluate()
    for step in range(progress["step"] + 1, setting("STEPS") + 1):
        rng = random.Random(f"{setting('SEED')}/{step}")
        batch = rng.choices(train, k=setting("BATCH"))
        groups = attempts(client, tokenizer, batch, setting("GROUP"), 1.0, rng.getrandbits(30))
        data = [
            datum(prompt, reply, reward - fmean(rewards))
            for prompt, replies, rewards in groups
            if len(set(rewards)) > 1  # equal rewards teach nothing
            for reply, reward in zip(replies, rewards, strict=True)
        ]
        if data:
            client.forward_backward(data, "importance_sampling").result(wait)
            client.optim_step(api.AdamParams(learning_rate=float(os.environ["LEARNING_RATE"]))).result(wait)
        progress.update(state=client.save_state(f"step-{step}").result(wait).path, step=step)
        (partial := Path(os.environ["PROGRESS_FILE"] + ".partial")).write_text(json.dumps(progress))
        partial.replace(os.environ["PROGRESS_FILE"])
        reward = fmean(fmean(rewards) for *_, rewards in groups)
        print(json.dumps({"step": step, "reward": reward, "trained_on": len(data)}), flush=True)
    evaluate()


def main() -> None:
    if not os.environ["TINKER_API_KEY"]:
        sys.exit("Set TINKER_API_KEY or MINT_API_KEY to the key that agentrl serve printed.")
    file, failures = Path(os.environ["PROGRESS_FILE"]), 0
    progress: Any = json.loads(file.read_text()) if file.exists() else {"step": 0, "state": None}
    while True:
        start = progress["step"]
        try:
            return run(progress)
        except Exception as error:  # a step that failed half way is done again, from the last saved state
            failures = 1 if progress["step"] > start else failures + 1
            hopeless = getattr(error, "status_code", 0) in (400, 401) or isinstance(error, FileNotFoundError)
            if hopeless or failures > setting("RETRIES"):
                sys.exit(f"{type(error).__name__}: {error}")
            print(f"{type(error).__name__}: {error}. Trying again in {2**failures} seconds.", file=sys.stderr)
            time.sleep(2**failures)


if __name__ == "__main__":
    main()
