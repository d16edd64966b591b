"""A window that a model's config asks for applies, as it does in Transformers."""

import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log, settings
from levattn.objection import warn_once

hax = pytest.importorskip("haliax")

from levanter.inference.jit_scheduler import DecodeState
from levanter.inference.page_table import PageTable
from levanter.layers.attention import AttentionMask
from levanter.models.gemma import Gemma2Config, Gemma3Config
from levanter.models.mistral import MistralConfig
from levanter.models.qwen import Qwen3Config

from support.meshes import make_mesh
from support.transformers_logits import STORED, TOKENS, hub_config, weight

KINDS = {"mistral": MistralConfig, "gemma2": Gemma2Config}
KINDS |= {"gemma3": Gemma3Config, "qwen3": Qwen3Config}
EXPECTED = np.load(STORED)
ROW = hax.named(np.int32(TOKENS), "position")


@pytest.fixture(autouse=True)
def in_full_precision():
    levattn.enable("auto")
    with jax.default_matmul_precision("highest"):
        yield


def load(name, scanned=True, **changes):
    config = dataclasses.replace(KINDS[name].from_hf_config(hub_config(name)), **changes)
    blank = eqx.filter_eval_shape(config.build, hax.Axis("vocab", 32), key=jax.random.key(0))
    blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), blank)
    with jax.set_mesh(make_mesh(jax.devices(), data=1)):
        shapes = hax.state_dict.to_torch_compatible_state_dict(blank)
        weights = {key: weight(key, x.shape) for key, x in shapes.items()}
        model = eqx.filter_jit(hax.state_dict.from_torch_compatible_state_dict)(blank, weights)
    if scanned:
        return model
    # Levanter cannot load a state dict into layers that are not stacked.
    layers = model.transformer.layers
    in_turn = hax.nn.BlockSeq(layers.unstacked(), layers.Block, layers.gradient_checkpointing)
    return eqx.tree_at(lambda model: model.transformer.layers, model, in_turn)


def logits(model, row=ROW):
    return eqx.filter_jit(model)(row, AttentionMask.causal()).rearrange(("position", "vocab")).array


def assert_transformers(found, name):
    np.testing.assert_allclose(found, EXPECTED[name][: len(found)], atol=1e-5)


@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("name", KINDS)
def test_a_config_from_the_hub(name, scanned):
    assert_transformers(logits(load(name, scanned)), name)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gemma3"])
def test_a_config_as_yaml_gives_it(name):
    pattern = {"sliding_window_pattern": 2} if name == "gemma3" else {}
    assert_transformers(logits(load(name, sliding_window=16, **pattern)), name)


@pytest.mark.parametrize("name", KINDS)
def test_an_export_and_a_pickle_keep_the_layers_windows(name):
    original = hub_config(name)
    config = pickle.loads(pickle.dumps(KINDS[name].from_hf_config(original)))
    exported = config.to_hf_config(32)
    for field in ("sliding_window", "layer_types", "query_pre_attn_scalar"):
        assert getattr(exported, field, None) == getattr(original, field, None)
    assert original.rope_parameters.items() <= exported.rope_parameters.items()


def test_a_call_that_is_handed_back_keeps_its_window():
    levattn.enable("cudnn,levanter" if jax.default_backend() == "cpu" else "reference")
    assert_transformers(logits(load("gemma2")), "gemma2")


def test_window_layers_skip_their_work():
    for name, word in [("mistral", "window=16"), ("gemma2", "ranges")]:
        decision_log.reset()
        jax.eval_shape(lambda model: model(ROW, AttentionMask.causal()), load(name))
        (decision,) = decision_log.decisions()
        assert word in str(decision.problem) and not decision.problem.has_mask


def test_the_log_says_so_once_and_only_for_a_longer_row(caplog):
    model = load("mistral")
    warn_once.cache_clear()
    for length, count in [(16, 0), (17, 1), (18, 1)]:
        jax.eval_shape(lambda row: model(row, AttentionMask.causal()), ROW["position", :length])
        assert caplog.text.count("3 of the 3 layers of MistralConfig get their window") == count


@pytest.mark.parametrize("backend", [None, "levanter"])
def test_stock_stays_as_it_was(backend):
    model = load("mistral")
    settings.enable(None) if backend is None else levattn.enable(backend)
    found = logits(model)
    assert_transformers(found[:16], "mistral")
    assert np.abs(found - EXPECTED["mistral"]).max() > 0.1


def test_paged_decoding():
    model, table = load("qwen3"), PageTable.init(8, 1, 8, 8)

    @jax.jit
    def step(state, cache, tokens, positions):
        state, batch = state.allocate_for_seq(0 * positions, positions)
        found, cache = model.decode(tokens, cache, batch, positions)
        return state, cache, found.array

    state, _ = DecodeState.init(table).reserve_slot(0)
    cache, found = model.initial_cache(table.spec(), dtype=jnp.float32), []
    for positions in np.arange(64, dtype=np.int32).reshape(-1, 4):
        at = hax.named(positions, "position")
        state, cache, rows = step(state, cache, ROW["position", at], at)
        found.append(rows)
    assert_transformers(np.concatenate(found), "qwen3")
