"""A tiny Llama for Levanter's engine, and the training path as the oracle of its answers."""

import dataclasses
import functools

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
import numpy as np
from levanter.inference.engine import InferenceEngine, InferenceEngineConfig, Request
from levanter.inference.jit_scheduler import SeqDecodingParams
from levanter.inference.utils import INVALID
from levanter.layers.attention import AttentionBackend, AttentionMask
from levanter.models.llama import LlamaConfig

from levattn import settings

VOCABULARY = 257
"""That of the demo's byte tokenizer."""
GAP = 5e-2 if jax.default_backend() == "gpu" else 3e-4
"""A GPU's products are TF32. Even a top_p of 1 drops 1e-4 of the mass."""


@functools.cache
def tiny_llama():
    sizes = {"hidden_dim": 32, "intermediate_dim": 32, "num_heads": 4, "num_kv_heads": 2}
    config = LlamaConfig(512, num_layers=1, attn_backend=AttentionBackend.VANILLA, **sizes)
    shapes = eqx.filter_eval_shape(
        config.build, hax.Axis("vocab", VOCABULARY), key=jax.random.key(0)
    )
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.5, x.shape), x.dtype), shapes)


def engine(max_seq_len, **limits):
    config = InferenceEngineConfig(max_seq_len, compute_dtype=jnp.float32, **limits)
    # To size the cache on a GPU, Levanter needs a mapping, and with a mapping it needs a mesh.
    mapping = None if jax.sharding.get_abstract_mesh().empty else {}
    return InferenceEngine.from_model_with_config(tiny_llama(), None, config, mapping)


def request(prompt, new_tokens, samples=1, stops=(), temperature=0.0, top_p=1.0, seed=0):
    """With None for `new_tokens` it has no limit."""
    wishes = dataclasses.replace(
        SeqDecodingParams.default(),
        temperature=np.float32(temperature),
        top_p=np.float32(top_p),
        key=jax.random.PRNGKey(seed),
        stop_tokens=padded(stops) if stops else None,
    )
    if new_tokens is not None:
        wishes = dataclasses.replace(wishes, max_num_tokens=np.int32(len(prompt) + new_tokens))
    return Request(list(prompt), 7, wishes, samples)


def padded(stops):
    longest = max(map(len, stops))
    rows = np.int32([[*[INVALID] * (longest - len(stop)), *stop] for stop in stops])
    return hax.named(rows, ("stop_seq", "position"))


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(VOCABULARY, size=length).tolist()


@jax.jit
def _scores(model, row):
    return jax.nn.log_softmax(model(hax.named(row, "position"), AttentionMask.causal()).array)


def scores_after(prompt, tokens):
    """[tokens, vocabulary]: the log-probabilities from which each token should have been drawn."""
    row = [*prompt, *tokens]
    row = np.int32(row + [0] * ((64 if len(row) <= 64 else 512) - len(row)))
    with settings.using(settings.Settings()):  # stock Levanter's dense attention
        return np.asarray(_scores(tiny_llama(), row))[len(prompt) - 1 :][: len(tokens)]


def assert_whole_and_right(requests, result):
    samples = [r for r in requests for _ in range(r.n_generations)]
    for asked, tokens, logprobs in zip(samples, result.tokens, result.logprobs, strict=True):
        wishes, row = asked.decode_params, asked.prompt_tokens + tokens
        stops = [] if wishes.stop_tokens is None else wishes.stop_tokens.array
        stops = [[x for x in stop if x != INVALID] for stop in stops]
        ends = range(len(asked.prompt_tokens) + 1, len(row) + 1)
        stopped = [end for end in ends if any(row[:end][-len(x) :] == x for x in stops)]
        assert len(row) == min([*stopped, wishes.max_num_tokens])
        scores = scores_after(asked.prompt_tokens, tokens)
        own = scores[np.arange(len(tokens)), np.int32(tokens)]
        np.testing.assert_allclose(logprobs, own, atol=GAP)
        if wishes.temperature == 0:
            np.testing.assert_allclose(own, scores.max(1), atol=GAP)
