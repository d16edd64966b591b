"""Levanter's real engine answers every request, as the training path would."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import levattn
from levattn import decision_log, settings
from levattn.objection import warn_once
from levattn.plugin import patching

pytest.importorskip("levanter")
hypothesis = pytest.importorskip("hypothesis")

from hypothesis import strategies as st
from levanter.inference import engine as levanter

from support import effort, engines
from support.engines import assert_whole_and_right, prompt, request
from support.meshes import make_mesh

LIMITS = {
    "few pages": {"page_size": 4, "max_pages": 24, "max_seqs": 6, "max_rounds": 3},
    "small steps": {"page_size": 7, "max_seqs": 4, "max_seqs_in_prefill": 2}
    | {"max_tokens_per_round": 2, "max_prefill_size": 20},
}


@pytest.fixture(autouse=True)
def enabled():
    levattn.enable("auto")
    engines.tiny_llama()  # other files share it, so it must not be made on this mesh
    with jax.set_mesh(make_mesh(jax.devices()[:1], data=1, model=1)):
        yield


@functools.cache
def engine(name):
    return engines.engine(32, **LIMITS[name]) if name in LIMITS else engines.engine(500)


tokens = st.integers(0, engines.VOCABULARY - 1)


@st.composite
def any_request(draw):
    own = prompt(draw(st.integers(1, 20)), draw(st.integers(0, 3)))
    # Random tokens would never come, but the likeliest first ones do.
    likely = np.argsort(engines.scores_after(own, [0])[0])[-2:].tolist()
    stop = st.sampled_from([likely[:1], likely[1:], [own[-1], likely[1]]]) | st.lists(
        tokens, min_size=1, max_size=3
    )
    return request(
        own,
        new_tokens=draw(st.integers(0, 12)),
        samples=draw(st.integers(1, 3)),
        stops=draw(st.lists(stop, max_size=2)),
        temperature=draw(st.sampled_from([0, 1])),
        seed=draw(st.integers(0, 99)),
    )


@pytest.mark.parametrize("limits", LIMITS)
@hypothesis.settings(
    max_examples=effort.examples(30),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(requests=st.lists(any_request(), max_size=12))
@pytest.mark.sampled
def test_any_requests_under_tight_limits(limits, requests):
    own = engine(limits)
    assert_whole_and_right(requests, own.generate(requests))
    assert not own.gen_state.decode_state.page_table.page_ref_counts.array.any()


@pytest.mark.parametrize(
    "requests",
    [
        [request(prompt(5, seed), 3) for seed in range(20)],
        [request(prompt(300, seed), 3) for seed in range(8)],
        [request(prompt(length), 4, samples=3) for length in (128, 129, 300)],
        pytest.param([request(prompt(4), 496)], marks=pytest.mark.thorough),
    ],
    ids=["many", "long", "samples", "to the last token"],
)
def test_under_levanters_defaults(requests):
    assert_whole_and_right(requests, engine("defaults").generate(requests))


def test_samples_share_the_full_pages_and_go_their_own_ways():
    own, used = engine("few pages"), []
    pages = lambda: np.asarray(own.gen_state.decode_state.page_table.page_ref_counts.array)
    asked = request(prompt(18), 6, samples=3, temperature=1)
    result = own.generate([asked], lambda _: used.append(sorted(pages()[pages() > 0])))
    assert used[0] == [1, 1, 1, 3, 3, 3, 3]
    assert len({tuple(tokens) for tokens in result.tokens}) == 3


def test_a_request_starts_while_a_long_one_runs():
    own, running = engine("few pages"), []
    requests = [request(prompt(2), 30), *(request(prompt(3, seed), 4) for seed in range(20))]
    own.generate(requests, lambda _: running.append({n for n, _ in own.local_map.values()}))
    assert any({0, 20} <= each for each in running)


@pytest.mark.parametrize(
    ("limits", "asked", "message"),
    [
        ("few pages", request(prompt(33), None), "prompt of 33 tokens .* max_seq_len=32"),
        ("few pages", request(prompt(20), 13), "needs 13 more, .* max_seq_len=32"),
        ("few pages", request(prompt(3), 20, samples=5), "each of 5 samples, .* max_pages=24"),
        ("few pages", request(prompt(3), 2, samples=7), "7 samples, but max_seqs is 6"),
        ("few pages", request([], 2), "an empty prompt"),
        ("few pages", request([1, 257], 2), "the token 257, but the model has 257"),
        ("few pages", request(prompt(5), -2), "a limit of 3, which counts the prompt"),
        (
            "few pages",
            request([1], 2, stops=[[1] * 17]),
            "up to 17 tokens, .* max_stop_tokens is 16",
        ),
        ("small steps", request(prompt(21), 2), "21 tokens, but max_prefill_size is 20"),
    ],
)
def test_a_request_that_can_never_fit_is_named(limits, asked, message):
    with pytest.raises(ValueError, match=f"Request 7 .*{message}.*Fix: "):
        engine(limits).generate([dataclasses.replace(request([1], 1), request_id=0), asked])


@pytest.mark.parametrize("asked", [request([1], None), request([1], 99, stops=[[1] * 9])])
def test_an_open_ended_answer_that_fills_its_room_is_reported(asked, caplog):
    assert len(engine("few pages").generate([asked]).tokens[0]) == 31
    assert "request 7 met no stop token, and was cut at 32 tokens by max_seq_len=32" in caplog.text


def test_a_reset_keeps_the_cache_where_it_is():
    own = engine("few pages")
    before = jax.tree.leaves(own.gen_state.cache)
    own.reset()
    assert all(a is b for a, b in zip(before, jax.tree.leaves(own.gen_state.cache), strict=True))


def test_the_default_cache_leaves_room_for_a_prefill(monkeypatch):
    from levattn.plugin.engine import memory

    for module in (memory, levanter):
        monkeypatch.setattr(module, "estimated_free_device_memory", lambda _: 40.0)
    config = levanter.InferenceEngineConfig(2**23)
    with jax.set_mesh(make_mesh(jax.devices(), data=1)):
        pages = levanter._infer_max_pages_from_hbm(engines.tiny_llama(), config, {})
    cache, logits = pages * 128 * 4 * 8 * 2, 2**23 * engines.VOCABULARY * 4
    assert 0.9 * 40 * 2**30 < cache + logits < 40 * 2**30


def test_the_same_keys_give_stocks_tokens():
    """Stock is right if one prefill holds all, and a prompt with several samples fills no page."""
    own = engine("few pages")
    requests = [
        request(prompt(3), 9, samples=2, temperature=0.7, top_p=0.9, seed=1),
        request(prompt(9), 12, temperature=1.3, top_p=0.5, seed=2),
        request(prompt(6), 12),
    ]
    requests.append(request(prompt(6), 12, stops=[own.generate(requests).tokens[-1][3:5]]))
    requests = [dataclasses.replace(r, request_id=n) for n, r in enumerate(requests)]
    ours = own.generate(requests)
    settings.enable(None)
    decision_log.reset()
    stock = own.generate(requests)
    assert not decision_log.decisions()
    assert ours.tokens == stock.tokens and len(ours.tokens[-1]) <= 5
    np.testing.assert_allclose(*(np.concatenate(x.logprobs) for x in (ours, stock)), atol=1e-2)


def test_code_that_has_changed_is_repaired_and_keeps_its_own_speed(monkeypatch, caplog):
    monkeypatch.setattr(patching, "fingerprint", lambda _: "other")
    warn_once.cache_clear()
    own = engines.engine(32, page_size=4, max_seqs=4, max_pages=16, max_tokens_per_round=1)
    requests = [request(prompt(9), 23, samples=2), *(request(prompt(20, n), 9) for n in range(3))]
    assert_whole_and_right(requests, own.generate(requests))
    assert "update_tokens: its code is not what levattn's faster version was" in caplog.text
    assert "generate: its code" in caplog.text and "a slower repair applies" in caplog.text
