"""The tuned linear layers and the fused adapters, against torch's, peft's and transformers' own."""

import pytest
import torch
import torch.nn.functional as F

from agentrl.model.cpu import onednn
from agentrl.model.cpu.fused_lora import fused_lora
from agentrl.model.fusion import FusedSwiGLU
from tests.helpers.models import gradients, make_policy, plain_model


@pytest.fixture(params=[False, True], ids=["blas", "onednn"])
def library(request, monkeypatch):
    """Runs a test with both matrix libraries, whichever this processor would get."""
    if request.param and not onednn.AVAILABLE:
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(onednn, "PREFERRED", request.param)


def first_mlp(model):
    return model.model.layers[0].mlp


@pytest.mark.parametrize("shape", [(24,), (0, 24), (5, 24), (2, 3, 24)])
@pytest.mark.parametrize("trained", [["x"], ["weight", "bias"], ["x", "weight", "bias"]])
def test_linear_has_torchs_values_and_gradients(shape, trained, library):
    inputs = {"x": torch.randn(shape), "weight": torch.randn(10, 24), "bias": torch.randn(10)}
    leaves = [inputs[name].requires_grad_() for name in trained]

    def output_and_gradients(linear):
        output = linear(*inputs.values()).mul_(2)  # callers may change the output in place
        return output, torch.autograd.grad(output.square().sum(), leaves)

    actual = output_and_gradients(onednn.linear)
    expected = output_and_gradients(F.linear)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("out_features", [[10], [10, 6, 7]])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_fused_lora_has_the_plain_values_and_gradients(gated, biased, out_features, tokens, library):
    torch.manual_seed(0)
    rank = 4
    x_and_gate = torch.randn(tokens, 48, requires_grad=True)
    x, gate = x_and_gate.split(24, -1)  # neither is contiguous
    downs = torch.randn(rank * len(out_features), 24, requires_grad=True)
    ups = [torch.randn(size, rank, requires_grad=True) for size in out_features]
    weights = [torch.randn(size, 48)[:, ::2] for size in out_features]  # nor are these
    biases = [torch.randn(size) if biased else None for size in out_features]

    plain_outputs = []
    for weight, bias, down, up in zip(weights, biases, downs.split(rank), ups, strict=True):
        inputs = F.silu(gate) * x if gated else x
        plain_outputs.append(F.linear(inputs, weight + up @ down, bias))
    expected = torch.cat(plain_outputs, 1)
    actual = torch.cat(fused_lora(x, gate if gated else None, weights, biases, downs, ups), 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    leaves = [x_and_gate, downs, *ups]
    for grad_output in (torch.randn_like(actual), torch.ones(()).expand_as(actual)):
        actual_gradients = torch.autograd.grad(actual, leaves, grad_output, retain_graph=True)
        expected_gradients = torch.autograd.grad(expected, leaves, grad_output, retain_graph=True)
        torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


def test_fused_mlp_gives_the_plain_result(tiny, library):
    policy = make_policy(tiny())
    x = torch.randn(2, 9, 64)
    fused = first_mlp(policy.model)
    plain = first_mlp(plain_model(policy))
    assert isinstance(fused, FusedSwiGLU)
    assert type(plain).__name__ == "LlamaMLP"

    actual = fused(x)
    expected = plain(x)
    torch.testing.assert_close(actual, expected)

    actual.square().mean().backward()
    expected.square().mean().backward()
    torch.testing.assert_close(gradients(fused), gradients(plain))


def test_fused_mlp_keeps_two_wide_tensors_of_four(tiny):
    tokens = 7

    def wide_tensors_kept(model):
        saved = []

        def keep(tensor):
            saved.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            first_mlp(model)(torch.randn(1, tokens, model.config.hidden_size))
        wide = tokens * model.config.intermediate_size
        return len({tensor.data_ptr() for tensor in saved if tensor.numel() == wide})

    policy = make_policy(tiny())
    assert wide_tensors_kept(policy.model) == 2
    assert wide_tensors_kept(plain_model(policy)) == 4
