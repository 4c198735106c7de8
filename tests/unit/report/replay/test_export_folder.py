"""An exported model is a folder like the published one, with a model card that is safe to publish."""

import json
import os
import shutil
import stat

import pytest
import torch
import transformers
from safetensors.torch import load_file

from agentrl.model.loading import edit_config, load_model
from agentrl.model.rounding import sample_weights, share_lost
from agentrl.report.replay.export_gguf import CONVERTER
from tests.helpers.runs import toy_flags

SECRET = "sk-4f9a8b7c6d5e4f3a2b1c"


@pytest.fixture
def published(tiny, tmp_path):
    """A tiny Granite 4 in bf16, with the config of an older release of transformers."""
    folder = shutil.copytree(tiny("granite4"), tmp_path / "private-base")
    load_model(str(folder), torch.bfloat16).save_pretrained(folder)
    edit_config(folder / "config.json", layer_types=["attention"] * 2)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# Base\n")
    (folder / "LICENSE").write_text("The terms.")
    return folder


@pytest.fixture
def train(cli, published, tmp_path):
    def train(*flags):
        status, _, err = cli(*toy_flags(tmp_path, published, steps=1), *flags)
        assert status == 0, err
        return tmp_path / "run"

    return train


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def dtypes(folder):
    return {weight.dtype for weight in load_file(folder / "model.safetensors").values()}


@pytest.mark.parametrize("rank", [4, 0])
def test_it_has_the_published_config_precision_and_licence_and_ordinary_modes(cli, train, published, tmp_path, rank):
    run, target = train(f"--lora.rank={rank}"), tmp_path / "export"
    umask = os.umask(0o027)
    try:
        status, _, err = cli("export", run, "--model", target)
    finally:
        os.umask(umask)
    assert status == 0, err
    assert read_config(target) == read_config(published)
    assert dtypes(target) == {torch.bfloat16}
    assert (target / "LICENSE").read_text() == "The terms."
    assert {stat.S_IMODE(file.stat().st_mode) for file in target.iterdir()} == {0o640}

    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    message = tokenizer.parse_response('<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>', prefix="")
    assert message["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}]


def test_training_that_would_be_rounded_away_is_kept_unless_a_precision_is_asked_for(cli, train, tmp_path):
    run = train("--optim.lr=1e-5")
    status, _, err = cli("export", run, "--model", tmp_path / "kept")
    assert (status, "bf16 rounds away" in err) == (0, True)
    assert (dtypes(tmp_path / "kept"), read_config(tmp_path / "kept")["dtype"]) == ({torch.float32}, "float32")
    kept, trained = (
        load_model(str(folder), torch.float32).state_dict() for folder in (tmp_path / "kept", run / "model")
    )
    assert all(torch.equal(kept[name], trained[name]) for name in trained)

    status, _, err = cli("export", run, "--model", tmp_path / "rounded", "--precision=bf16")
    assert (status, "bf16 rounds away" in err, dtypes(tmp_path / "rounded")) == (0, True, {torch.bfloat16})


@pytest.mark.parametrize("size", [1e-6, 1e-4, 1e-2])
def test_the_sample_gives_the_share_that_all_weights_lose(size):
    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 1024, bias=False).bfloat16().float().requires_grad_(False)
    start, before = layer.weight.clone(), sample_weights(layer)
    layer.weight += size * torch.randn_like(start)
    change, left = (layer.weight - start).double(), (layer.weight.bfloat16() - start).double()
    exact = 1 - (left * change).sum() / (change * change).sum()
    assert share_lost(before, sample_weights(layer), torch.bfloat16) == pytest.approx(float(exact), abs=0.01)


def test_the_card_tells_of_the_run_and_no_file_has_a_secret_or_a_path(cli, train, tmp_path):
    run = train("--rollout.temperature=0.7", f"--curriculum.hint=Use {SECRET} in {tmp_path}")
    assert cli("export", run, "--model", tmp_path / "export")[0] == 0
    card = (tmp_path / "export/README.md").read_text()
    [last] = (json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()[-1:])
    assert card.startswith("---\nlicense: mit\n")
    assert "| `rollout.temperature` | `0.7` |" in card
    assert "On 4 tasks" in card
    assert f"| This model (step 1) | {last['reward']:+.2f} |" in card
    for file in (tmp_path / "export").iterdir():
        assert not [word for word in (SECRET, tmp_path.name, "private-base") if word.encode() in file.read_bytes()], (
            file
        )


def test_a_whole_model_is_exported_though_its_base_is_gone(cli, train, published, tmp_path):
    run = train("--lora.rank=0")
    shutil.rmtree(published)
    status, _, err = cli("export", run, "--model", tmp_path / "export")
    assert status == 0, err
    assert dtypes(tmp_path / "export") == {torch.float32}


def test_a_converter_that_is_missing_or_fails_leaves_nothing(cli, train, tmp_path):
    run, out = train(), tmp_path / "out"
    flags = ["export", run, "--gguf", out / "m.gguf", "--converter", tmp_path]
    status, _, err = cli(*flags)
    assert (status, f"no file {tmp_path / CONVERTER}" in err, out.exists()) == (2, True, False)

    (tmp_path / CONVERTER).write_text("import sys\nopen(sys.argv[2].partition('=')[2], 'w')\nsys.exit('Unknown model')")
    status, _, err = cli(*flags)
    assert (status, "Unknown model" in err, list(out.iterdir())) == (1, True, [])

    (out / "m.Modelfile").write_text("mine")
    status, _, err = cli(*flags)
    assert (status, "already exists" in err) == (2, True)
