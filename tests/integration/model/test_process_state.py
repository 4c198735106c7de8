"""Loading, sampling and training change nothing that the user's own models depend on.

It runs in a process of its own, so that what importing agentrl does is seen too.
"""

import subprocess
import sys
import tempfile

import peft
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from tests.helpers.files import ROOT


def torch_settings():
    return {
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "modes": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")),
        "overrides": torch.overrides.has_torch_function((torch.ones(1),)),
        "kernels": (torch.backends.mkldnn.enabled, torch.are_deterministic_algorithms_enabled()),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
        "compiler": torch._dynamo.config.recompile_limit,
        "verbosity": transformers.logging.get_verbosity(),
    }


def code_of(model):
    """The methods of each class in the model, the functions of their modules, and the attention functions."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    owners = [*classes, *(sys.modules[each.__module__] for each in classes)]
    code = {(owner, name): value for owner in owners for name, value in vars(owner).items() if callable(value)}
    return code | dict(ALL_ATTENTION_FUNCTIONS)


def behaviour(folder):
    """A newly loaded model with peft's adapters, and its logits and gradients in training mode."""
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)).train()
    logits = model(input_ids=torch.arange(20)[None]).logits
    logits.sum().backward()
    return model, [logits, *(weight.grad for weight in model.parameters() if weight.requires_grad)]


def use_a_model_before_and_after_agentrl(folder):
    model, results = behaviour(folder)
    settings = torch_settings()
    code = code_of(model)
    assert "agentrl.model.policy" not in sys.modules

    from tests.helpers.engines import sample
    from tests.helpers.models import make_policy
    from tests.helpers.trees import forked_rows

    for rank, precision in [(4, "fp32"), (0, "bf16")]:
        policy = make_policy(folder, rank, precision=precision, activation_checkpointing=True)
        sample(policy, [(5, 6, 7)])
        for _, scores in policy.score_micro_batches(forked_rows()):
            scores.logprobs.sum().backward()
        with tempfile.TemporaryDirectory() as saved:
            policy.save_merged(saved)

    later_model, later_results = behaviour(folder)
    torch.testing.assert_close(later_results, results, atol=0, rtol=0)
    assert list(map(type, later_model.modules())) == list(map(type, model.modules()))
    assert torch_settings() == settings
    later_code = code_of(model)
    assert [name for name in code if later_code[name] is not code[name]] == []


def test_the_users_own_models_behave_as_before(tiny):
    command = [sys.executable, "-m", __name__, tiny()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    use_a_model_before_and_after_agentrl(sys.argv[1])
