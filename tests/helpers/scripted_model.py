"""A real one-layer model whose weights are set so that it follows a script, however long its prompt is."""

import torch
import transformers

from tests.helpers.models import SMOL

# The first dimensions of the hidden state. One for each step of the script follows, and the rest are random.
CONSTANT, HAS_SPOKEN, FIRST_STEP, FIRST_RANDOM = 0, 1, 2, 16
HEAD_SIZE = 32
UNROTATED = HEAD_SIZE // 2 - 1  # the dimension that RoPE turns least


def save_scripted_model(folder, first_reply, later_reply):
    """`first_reply` is a list of steps, each a list of texts of which one is sampled. Each text becomes one token.

    A token tells which step it belongs to, and so which comes next. The first head looks for the first reply's end. The
    second head and the MLP are random, so the choice within a step depends on the whole context.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens([text for step in [*first_reply, [later_reply]] for text in step])
    steps = [tokenizer.convert_tokens_to_ids(step) for step in first_reply]
    later, stop = tokenizer.convert_tokens_to_ids(later_reply), tokenizer.eos_token_id

    torch.manual_seed(0)
    sizes = {"hidden_size": 2 * HEAD_SIZE, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"max_position_embeddings": 32768, "rope_parameters": {"rope_type": "default", "rope_theta": 1e12}}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), initializer_range=0.1, eos_token_id=stop, **sizes, **rope
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp

    embedding[:, :FIRST_RANDOM] = head[:, :FIRST_RANDOM] = 0
    embedding[:, CONSTANT] = 1
    head[steps[0], CONSTANT], head[steps[0], HAS_SPOKEN], head[later, CONSTANT] = 15, -30, 8
    successions = zip([*steps, later], [*steps[1:], stop, stop], strict=True)
    for dimension, (step, following) in enumerate(successions, FIRST_STEP):
        embedding[step, dimension] = 1
        head[following, dimension] = 40

    last_step = FIRST_STEP + len(steps) - 1
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight[:HEAD_SIZE] = 0
    attention.q_proj.weight[UNROTATED, CONSTANT] = attention.k_proj.weight[UNROTATED, last_step] = 3
    attention.v_proj.weight[0, last_step] = 0.2
    for projection in (attention.o_proj, mlp.down_proj):
        projection.weight[:FIRST_RANDOM] = 0
        projection.weight *= 0.2
    attention.o_proj.weight[HAS_SPOKEN, 0] = 1

    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
