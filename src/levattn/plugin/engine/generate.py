"""Answers every request. Levanter prefills once, and leaves empty what did not fit into that."""

import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from levanter.inference import engine as levanter

from levattn.plugin.engine import requests as limits
from levattn.plugin.engine import tables

Answer = tuple[list[int], list[float]]
Answers = dict[int, list[Answer]]
"""For each request's number, the tokens and log-probabilities of each sample."""

_NO_WEIGHT_COPIES = {
    # Each step slices a layer out of the stacked weights. Only cuBLAS reads a slice where it lies.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_enable_dynamic_slice_fusion": True,
    "xla_gpu_dot_merger_threshold_mb": 0,  # or q, k and v's matrices are joined in each step
}


def as_slots_come_free(
    stock: Any, engine: Any, requests: Sequence[Any], step_callback: Any = None
) -> Any:
    return _whole(engine, requests, lambda waiting: _run(engine, waiting, step_callback))


def in_waves(stock: Any, engine: Any, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """For an engine whose insides we do not know: each call of `stock` gets one prefill's worth."""

    def run(waiting: deque[Any]) -> Answers:
        config, answers = engine.config, {}
        pages = engine.gen_state.decode_state.page_table.num_pages
        # Levanter gives up after `max_seq_len // max_rounds` calls, and has no other use for it.
        engine.config = dataclasses.replace(config, max_seq_len=2**31 - 1)
        try:
            while wave := _take(waiting, config, config.max_seqs, pages):
                result = stock(engine, wave, *args, **kwargs)
                samples = zip(result.tokens, result.logprobs, strict=True)
                for request in wave:
                    answers[request.request_id] = [
                        next(samples) for _ in range(request.n_generations)
                    ]
        finally:
            engine.config = config
        return answers

    return _whole(engine, requests, run)


def _whole(engine: Any, requests: Sequence[Any], run: Callable[[deque[Any]], Answers]) -> Any:
    """Checks the requests before they run, and their answers after."""
    # The engine keys its results by id, and callers may repeat one.
    fitted = [
        dataclasses.replace(limits.fitted(engine, request), request_id=number)
        for number, request in enumerate(requests)
    ]
    answers = run(deque(r for r in fitted if r.decode_params.max_num_tokens > len(r.prompt_tokens)))
    samples: list[Answer] = []
    for given, own in zip(requests, fitted, strict=True):
        found = answers.get(own.request_id) or [([], []) for _ in range(own.n_generations)]
        for tokens, _ in found:
            _check_end(engine, given, own, [*own.prompt_tokens, *tokens])
        samples += found
    return levanter.GenerationResult(
        tokens=[tokens for tokens, _ in samples],
        logprobs=[scores for _, scores in samples],
        total_generated=sum(len(tokens) for tokens, _ in samples),
    )


def _check_end(engine: Any, given: Any, fitted: Any, row: list[int]) -> None:
    stops, limit = fitted.decode_params.stop_tokens, fitted.decode_params.max_num_tokens
    if stops is not None and limits.has_stopped(row, stops.array):
        return
    if len(row) < limit:
        raise RuntimeError(
            f"Levanter's engine left request {given.request_id} at {len(row)} of its {limit} "
            "tokens. Fix: upgrade levattn"
        )
    if limit < int(given.decode_params.max_num_tokens):
        rooms = limits.rooms(engine, len(given.prompt_tokens), given.n_generations)
        logging.getLogger("levattn").warning(
            "levattn: an answer to request %s met no stop token, and was cut at %d tokens by %s",
            *(given.request_id, len(row), min(rooms, key=rooms.__getitem__)),
        )


def _take(waiting: deque[Any], config: Any, slots: int, pages: int) -> list[Any]:
    """The next requests, as many as one prefill holds. None can run out of pages later."""
    taken: list[Any] = []
    tokens = config.max_prefill_size
    while waiting and len(taken) < config.max_seqs_in_prefill:
        tokens -= len(waiting[0].prompt_tokens)
        slots -= waiting[0].n_generations
        pages -= limits.pages_needed(waiting[0], config.page_size)
        if min(tokens, slots, pages) < 0:
            break
        taken.append(waiting.popleft())
    return taken


def _run(engine: Any, waiting: deque[Any], step_callback: Any) -> Answers:
    engine.reset()
    config, total = engine.config, engine.gen_state.decode_state.page_table.num_pages
    reserved: dict[int, int] = {}
    """The pages of each request that has a sample running."""
    iteration = 0
    while waiting or reserved:
        if batch := _take(waiting, config, len(engine.free_slots), total - sum(reserved.values())):
            reserved |= {r.request_id: limits.pages_needed(r, config.page_size) for r in batch}
            outputs = engine._prefill_batch(batch)
        else:
            if step_callback is not None:
                step_callback(iteration)
            iteration += 1
            engine.gen_state, outputs = decoding_loop(jax.default_backend())(
                *(engine.gen_state, engine.model, engine.sampler),
                *(config.imputed_max_tokens_per_round, config.max_rounds),
            )
        if not engine._extract_outputs(outputs):
            break  # stuck, which `_check_end` reports
        _free_finished(engine)
        running = {number for number, _ in engine.local_map.values()}
        reserved = {number: pages for number, pages in reserved.items() if number in running}
    results, engine.results = engine.results, {}
    return {
        number: [(samples[k].token_list, samples[k].logprobs) for k in sorted(samples)]
        for number, samples in results.items()
    }


def _free_finished(engine: Any) -> None:
    done = [
        slot for slot, (number, k) in engine.local_map.items() if engine.results[number][k].done
    ]
    if not done:
        return
    for slot in done:
        del engine.local_map[slot]
    engine.free_slots += done
    state = engine.gen_state.decode_state
    state = tables.release(state, np.isin(np.arange(state.max_seqs), done))
    engine.gen_state = dataclasses.replace(engine.gen_state, decode_state=state)


@functools.cache
def decoding_loop(platform: str) -> Any:
    """Levanter's own, compiled with our options."""

    def run_generation_loop(*arguments: Any) -> Any:
        token = tables.pages_are_reserved.set(True)
        try:
            return levanter._run_generation_loop.__wrapped__(*arguments)
        finally:
            tables.pages_are_reserved.reset(token)

    return jax.jit(
        run_generation_loop,
        static_argnums=(3, 4),
        donate_argnums=0,
        compiler_options=_NO_WEIGHT_COPIES if platform == "gpu" else None,
    )
