"""The local engine's tokens a second, with and without CUDA graphs, on a random model of Qwen3-0.6B's shape.

With --tiny it runs on a CPU, which has no graphs. That checks the script and measures nothing of note.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from gpu import QWEN3, TINY
from gpu_steps import save_models
from workload import GROUP, random_prompts

from agentrl.config.settings import ComputeSettings, LocalSettings, LoraSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.cache import TreeCache
from agentrl.engines.local.engine import LocalEngine
from agentrl.episode import Json
from agentrl.model.policy import Policy


async def measure(policy: Policy, streams: int, tokens: int, cuda_graphs: bool) -> Json:
    """The second batch, so without the probes but with the captures, which follow each update."""
    engine = LocalEngine(LocalSettings(cuda_graphs=cuda_graphs))
    prompts = random_prompts(streams // GROUP, 2 * tokens, policy.config.vocab_size) * GROUP
    for version in range(2):
        await engine.update_weights(policy, version)
        began = time.perf_counter()
        params = [SamplingParams(1.0, tokens, frozenset(), seed) for seed in range(streams)]
        await asyncio.gather(*map(engine.generate, prompts, params))
        seconds = time.perf_counter() - began

    assert isinstance(engine.cache, TreeCache)
    replays = engine.cache.graphs.replays if engine.cache.graphs else 0
    return {
        "streams": streams,
        "cuda_graphs": cuda_graphs,
        "replays": replays,
        "tokens_a_second": streams * tokens / seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if not torch.cuda.is_available() and not tiny:
        sys.exit("There is no GPU. To check the script on a CPU, pass --tiny.")

    with tempfile.TemporaryDirectory() as scratch:
        save_models(Path(scratch), TINY if tiny else QWEN3)
        policy = Policy(f"{scratch}/policy", LoraSettings(), ComputeSettings(micro_batch_tokens=8192))
        for streams in [8] if tiny else [8, 64, 256]:
            for cuda_graphs in (False, True):
                figures = asyncio.run(measure(policy, streams, 8 if tiny else 256, cuda_graphs))
                print(json.dumps(figures), flush=True)
                if cuda_graphs and policy.device.type == "cuda" and not figures["replays"]:
                    sys.exit("No graph was replayed.")


if __name__ == "__main__":
    main()
