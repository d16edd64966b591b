"""Whether a request fits an engine, and what it takes of it."""

import dataclasses
from typing import Any

import jax
import numpy as np
from levanter.inference.utils import is_valid

_NO_LIMIT = 2**30
"""`SeqDecodingParams.default()` has a `max_num_tokens` above this."""


def fitted(engine: Any, request: Any) -> Any:
    """The request with a limit that the engine can reach. Raises if there is none.

    A request with stop tokens, or with no limit of its own, may well end in time. It gets all the
    room that there is.
    """
    wishes = jax.device_get(request.decode_params)
    asked, stops = int(wishes.max_num_tokens), wishes.stop_tokens
    is_open = asked > _NO_LIMIT or stops is not None
    prompt, name = request.prompt_tokens, f"Request {request.request_id}"
    new_tokens = asked - len(prompt)
    require_fit(
        engine, name, prompt, min(new_tokens, 1) if is_open else new_tokens, request.n_generations
    )
    if stops is not None:
        require_room_for_stops(engine, name, *stops.array.shape)
    limit = min(asked, *rooms(engine, len(prompt), request.n_generations).values())
    wishes = dataclasses.replace(wishes, max_num_tokens=np.int32(limit))
    return dataclasses.replace(request, decode_params=wishes)


def require_fit(engine: Any, name: str, prompt: list[int], new_tokens: int, samples: int) -> None:
    config, vocabulary = engine.config, engine.model.Vocab.size
    if len(prompt) == 0:
        raise ValueError(f"{name} has an empty prompt. Fix: give it a token, such as BOS")
    if unknown := [token for token in prompt if not 0 <= token < vocabulary]:
        raise ValueError(
            f"{name} has the token {unknown[0]}, but the model has {vocabulary}. "
            "Fix: use the model's own tokenizer"
        )
    if not 1 <= samples <= config.max_seqs:
        raise ValueError(
            f"{name} asks for {samples} samples, but max_seqs is {config.max_seqs}. "
            f"Fix: ask for 1 to {config.max_seqs}, or raise max_seqs"
        )
    if new_tokens < 0:
        raise ValueError(
            f"{name} has a prompt of {len(prompt)} tokens, but a limit of "
            f"{len(prompt) + new_tokens}, which counts the prompt too. Fix: raise the limit"
        )
    for setting, room in rooms(engine, len(prompt), samples).items():
        if len(prompt) + new_tokens > room:
            each = f" for each of {samples} samples" if samples > 1 else ""
            raise ValueError(
                f"{name} has a prompt of {len(prompt)} tokens and needs {new_tokens} more{each}, "
                f"which is too long for {setting}. Fix: raise that setting, or shorten the request"
            )
    if len(prompt) > config.max_prefill_size:
        raise ValueError(
            f"{name} has a prompt of {len(prompt)} tokens, but max_prefill_size is "
            f"{config.max_prefill_size}. Fix: raise that setting, or shorten the prompt"
        )


def require_room_for_stops(engine: Any, name: str, count: int, longest: int) -> None:
    config = engine.config
    if count > config.max_stop_seqs or longest > config.max_stop_tokens:
        raise ValueError(
            f"{name} has {count} stop sequences of up to {longest} tokens, but max_stop_seqs is "
            f"{config.max_stop_seqs} and max_stop_tokens is {config.max_stop_tokens}. "
            "Fix: raise them"
        )


def rooms(engine: Any, prompt_length: int, samples: int) -> dict[str, int]:
    """The longest that each setting lets a sample grow, with its prompt."""
    table = engine.gen_state.decode_state.page_table
    shared = prompt_length // table.page_size
    pages = shared + (table.num_pages - shared) // samples
    by_pages = pages * table.page_size + 1 if shared <= table.num_pages else 0
    return {
        f"max_seq_len={engine.config.max_seq_len}": engine.config.max_seq_len,
        f"max_pages={table.num_pages} of {table.page_size} tokens": by_pages,
    }


def pages_needed(request: Any, page_size: int) -> int:
    """At its limit. The samples share the prompt's full pages, and a last token is never cached."""
    shared = len(request.prompt_tokens) // page_size
    each = -(-(int(request.decode_params.max_num_tokens) - 1) // page_size)
    return shared + request.n_generations * (each - shared)


def has_stopped(tokens: list[int], stops: Any) -> bool:
    """`stops` holds sequences of tokens. As in the engine, their padding matches anything."""
    backwards = [[(i, x) for i, x in enumerate(stop[::-1], 1) if is_valid(x)] for stop in stops]
    return any(
        stop and all(i <= len(tokens) and tokens[-i] == x for i, x in stop) for stop in backwards
    )
