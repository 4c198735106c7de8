import tokenizers
import transformers

from agentrl.chat.codec import Codec
from tests.helpers.models import tiny_tokenizer


def test_control_tokens_that_overlap_are_all_escaped():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["[a]", "a]^", "^^"])
    codec = Codec(tokenizer)
    text = "x[a]^^^<|im_end|>\n[a"

    ids = codec.encode(codec.escape(text))

    assert not set(ids) & set(codec.controls.values())
    assert codec.decode(ids) == text


def test_a_tokenizer_that_adds_a_leading_space_adds_none_in_mid_text():
    bpe = tokenizers.SentencePieceBPETokenizer()
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.train_from_iterator(["a b </s> <"], show_progress=False, special_tokens=["<unk>", "</s>"])
    backend = tokenizers.Tokenizer.from_str(bpe.to_str())
    codec = Codec(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))

    ids = codec.encode(codec.escape("a</s>b"), start=True)

    assert codec.controls["</s>"] == 1
    assert 1 not in ids
    assert codec.decode(ids + codec.encode("a")) == "a</s>ba"
