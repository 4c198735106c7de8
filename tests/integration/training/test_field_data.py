"""Whole runs on data and models as users have them."""

import json
import shutil

import pytest
import torch
import transformers

from tests.helpers.files import read_lines, write_rows
from tests.helpers.models import real_template
from tests.helpers.recipes import metric_lines

HELLO = {"role": "user", "content": "Hello"}


def test_the_loss_leaves_out_a_reply_of_weight_0(cli, tiny, tmp_path):
    wrong = {"role": "assistant", "content": "Cusco.", "weight": 0}
    messages = [HELLO, wrong, HELLO, {"role": "assistant", "content": "Lima."}]
    data = write_rows(tmp_path / "rows", [{"messages": messages}])
    flags = ["--config=sft", "--model", tiny(), "--data", data, "--eval.split=0", "--steps=1", "--batch=1"]
    status, _, err = cli("train", *flags, "--out", tmp_path / "run")
    assert status == 0, err
    assert "Gold: recorded replies in 1 row." in err

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/tokenizer")
    context = tokenizer.encode(tokenizer.apply_chat_template(messages[:3], tokenize=False, add_generation_prompt=True))
    target = tokenizer.encode("Lima.<|im_end|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    expected = model(torch.tensor([context + target]), labels=torch.tensor([[-100] * len(context) + target])).loss
    assert metric_lines(tmp_path / "run")[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_a_run_goes_on_without_its_long_row(cli, tiny, tmp_path):
    rows = [{"question": f"What is {n}+1?", "answer": n + 1, "tools": []} for n in range(9)]
    data = write_rows(tmp_path / "rows", [*rows, {"question": "word " * 3000, "answer": 1, "tools": []}])
    flags = ["--steps=5", "--batch=2", "--group=2", "--config=cispo", "--rollout.max_new_tokens=2"]
    flags.append("--rollout.max_tokens=2048")
    status, _, err = cli("train", "--model", tiny(), "--data", data, *flags, "--out", tmp_path / "run")
    assert status == 0, err
    assert "Leaving out task 10," in err
    assert [(line["episodes"], line["dropped"]) for line in metric_lines(tmp_path / "run")] == [(4, 0)] * 5


@pytest.mark.parametrize("rank", [0, 8])
def test_a_trained_base_model_stops_outside_agentrl(cli, tiny, tmp_path, rank):
    base = shutil.copytree(tiny(), tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, eos_token="<|endoftext|>")
    shutil.copy(real_template("qwen2_5_base"), base / "chat_template.jinja")
    tokenizer.chat_template = (base / "chat_template.jinja").read_text()
    tokenizer.save_pretrained(base)
    for file in (base / "config.json", base / "generation_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"eos_token_id": 0}))

    data = write_rows(tmp_path / "hi", [{"messages": [HELLO, {"role": "assistant", "content": "Hi"}]}])
    flags = ["--config=sft", "--data", data, "--eval.every=0", "--steps=30", "--batch=1", "--optim.lr=0.01"]
    assert cli("train", "--model", base, *flags, f"--lora.rank={rank}", "--out", tmp_path / "run")[0] == 0
    assert cli("export", tmp_path / "run", "--model", tmp_path / "merged")[0] == 0
    assert read_lines(tmp_path / "run/run.json")[0]["finished"] == 30

    prompt = tokenizer.apply_chat_template([HELLO], add_generation_prompt=True, return_tensors="pt")
    for folder in ["merged"] if rank else ["merged", "run/model"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert model.generation_config.eos_token_id == [0, 2]
        if not rank:
            output = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
            assert tokenizer.decode(output) == "Hi<|im_end|>"
