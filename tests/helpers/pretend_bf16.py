"""Puts any processor on the path of one with bf16 instructions."""

import torch.nn.functional as F

from agentrl.model.cpu import bf16, onednn


def pretend_bf16(set_attribute):
    """With AVX-512, oneDNN emulates the products itself. Without, they are summed in fp32 and rounded once."""
    set_attribute(bf16, "is_fast", lambda: True)
    if not onednn.PREFERRED:
        set_attribute(onednn, "PREFERRED", True)
        set_attribute(onednn, "linear_kernel", _linear_kernel)
        set_attribute(onednn, "pack_weight", lambda weight: weight)


def _linear_kernel(x, weight, bias=None, plus=None):
    assert x.dtype == weight.dtype
    result = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
    return (result if plus is None else result + plus).to(weight.dtype).detach()
