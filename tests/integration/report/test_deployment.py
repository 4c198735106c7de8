"""Real models, trained, exported and served by llama.cpp and Ollama, give the prompts and the calls of training."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import requests
import transformers

import agentrl
from agentrl.cli import export
from agentrl.config.config import Config
from agentrl.model.published import published_file
from tests.helpers.llama_cpp import BIN, OLLAMA, OLLAMA_URL, llama_server, ollama, require_llama_cpp
from tests.helpers.models import SMOL

ARGUMENTS = {"expression": "37 * 43"}
TASK = {
    "messages": [{"role": "user", "content": "Calculate 37 * 43."}],
    "tools": ["calculate_math"],
    "calls": [{"name": "calculate_math", "arguments": ARGUMENTS}],
    "answers": ["1591"],
}
CALLS = [{"type": "function", "function": {"name": "calculate_math", "arguments": ARGUMENTS}}]
ALL_THE_SAME = ("prompts  the same in 2 of 2 turns", "calls    the same in 2 of 2 turns")


def train_and_export(folder, **settings):
    """The folder then has run/, model/, model.gguf and model.Modelfile."""
    require_llama_cpp()
    few = {"steps": 1, "batch": 1, "curriculum": {"max_group": 2, "search": 0}, "rollout": {"max_new_tokens": 48}}
    agentrl.train(data=[TASK], eval={"data": [TASK]}, out=str(folder / "run"), **few | settings)
    export.run([str(folder / "run"), f"--model={folder}/model", f"--gguf={folder}/model.gguf", f"--converter={BIN}"])
    return folder


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """It learns its one task by heart, in the shipped template."""
    folder = tmp_path_factory.mktemp("smollm2")
    yield train_and_export(folder, model=SMOL, steps=0, warm_start={"steps": 10, "batch": 1, "lr": 2e-3})
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    yield train_and_export(folder)
    shutil.rmtree(folder)


def last_episode(folder):
    return agentrl.Run(folder / "run").episodes("eval")[-1]


@pytest.mark.parametrize("name", ["smollm2", "granite"])
def test_llama_cpp_gives_the_prompts_and_the_calls_of_training(cli, request, name):
    folder = request.getfixturevalue(name)
    episode = last_episode(folder)
    with llama_server(folder / "model.gguf") as url:
        status, out, err = cli("audit", "--model", folder / "model", "--url", url)
        body = {"messages": TASK["messages"], "tools": episode.tools, "temperature": 0}
        answer = requests.post(f"{url}/v1/chat/completions", json=body, timeout=600).json()

    assert status == 0, out + err
    assert all(line in out for line in (*ALL_THE_SAME, "token by token")), out
    [call] = answer["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("calculate_math", ARGUMENTS)


@pytest.mark.parametrize(("name", "base"), [("smollm2", SMOL), ("granite", Config.model)])
def test_the_folder_is_like_the_published_one_and_transformers_reads_its_calls(request, name, base):
    folder = request.getfixturevalue(name)
    config, published = (
        json.loads(Path(file).read_text())
        for file in (folder / "model/config.json", published_file(base, "config.json"))
    )
    # One step of RL is too small for bf16, and learning by heart is not.
    assert config == published | ({"torch_dtype": "float32"} if name == "granite" else {})
    card = (folder / "model/README.md").read_text()
    assert f"license: apache-2.0\nbase_model: {base}\n" in card

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    episode = last_episode(folder)
    prompt = tokenizer.apply_chat_template(TASK["messages"], tools=list(episode.tools), add_generation_prompt=True)
    assert tuple(prompt["input_ids"]) == episode.turns[0].prompt_ids
    assert (
        tokenizer.parse_response(list(episode.turns[0].output_ids), prefix=prompt["input_ids"])["tool_calls"] == CALLS
    )


def test_the_audit_shows_where_a_server_with_another_template_differs(cli, smollm2):
    template = smollm2 / "edited.jinja"
    template.write_text((smollm2 / "model/chat_template.jinja").read_text().replace("To use one", "To call one"))
    with llama_server(smollm2 / "model.gguf", "--chat-template-file", template) as url:
        status, out, _ = cli("audit", "--model", smollm2 / "model", "--url", url)
    assert status == 1
    fault, training, server = out.splitlines()[-3:]
    assert "turn 1, the prompt differs after" in fault
    assert ("To use one" in training, "To call one" in server) == (True, True)


def test_ollama_gives_them_too(smollm2):
    with (smollm2 / "model.Modelfile").open("a") as modelfile:
        modelfile.write("PARAMETER num_thread 1\n")
    with ollama(smollm2 / "home") as run:
        created = run(OLLAMA, "create", "trained", "-f", smollm2 / "model.Modelfile")
        assert created.returncode == 0, created.stderr
        audit = run(sys.executable, "-m", "agentrl", "audit", "--model", smollm2 / "model", "--url", OLLAMA_URL)
    assert audit.returncode == 0, audit.stdout + audit.stderr
    assert all(line in audit.stdout for line in (*ALL_THE_SAME, "as text")), audit.stdout
