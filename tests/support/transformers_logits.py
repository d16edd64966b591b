"""Small random models with windows, and the logits that Transformers gives them.

To store those again, run this file with a Python that has PyTorch and Transformers (last: 5.12.1).
"""

import zlib
from pathlib import Path

import numpy as np

STORED = Path(__file__).with_suffix(".npz")
TOKENS = np.random.default_rng(0).integers(32, size=64)
_SMALL = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
_SMALL |= {"max_position_embeddings": 64, "sliding_window": 16, "tie_word_embeddings": True}
_GEMMA = {"query_pre_attn_scalar": 12, "final_logit_softcapping": None}
CONFIGS = {
    "mistral": ("MistralConfig", {"tie_word_embeddings": False}),
    "gemma2": ("Gemma2Config", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3TextConfig", _GEMMA | {"sliding_window_pattern": 2}),
    "qwen3": ("Qwen3Config", {"use_sliding_window": True, "max_window_layers": 1}),
}


def hub_config(name):
    import transformers

    kind, fields = CONFIGS[name]
    return getattr(transformers, kind)(**_SMALL | fields)


def weight(name, shape):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return np.float32(random.normal(0.5 if len(shape) == 1 else 0, 0.2, shape))


def main():
    import torch
    import transformers

    logits = {}
    for name in CONFIGS:
        model = transformers.AutoModelForCausalLM.from_config(
            hub_config(name), attn_implementation="eager"
        )
        with torch.no_grad():
            for key, x in model.named_parameters():
                x.copy_(torch.from_numpy(weight(key, tuple(x.shape))))
            logits[name] = model.eval()(torch.from_numpy(TOKENS[None])).logits[0].numpy()
    np.savez(STORED, **logits)


if __name__ == "__main__":
    main()
