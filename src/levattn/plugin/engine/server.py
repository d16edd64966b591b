"""Makes the server refuse what cannot fit, heed each stop string, and say why an answer ended."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import haliax as hax
import numpy as np
from fastapi import HTTPException
from fastapi.responses import JSONResponse
from levanter.inference.utils import INVALID

from levattn.plugin.engine import requests as limits


class _Refusal(HTTPException):
    """Levanter passes on an `HTTPException`, and makes a 500 of any other."""


def create_app(stock: Any, *args: Any, **kwargs: Any) -> Any:
    def respond(_: Any, refusal: _Refusal) -> JSONResponse:
        error = {"message": refusal.detail, "type": "invalid_request_error"}
        return JSONResponse({"detail": refusal.detail, "error": error}, refusal.status_code)

    app = stock(*args, **kwargs)
    app.add_exception_handler(_Refusal, respond)
    return app


class _Stops(list[int]):
    """Levanter joins all stop strings into one, which then never comes. This keeps them apart."""

    each: list[list[int]]


class _Gate:
    """Stands in for the server's context during one HTTP request."""

    def __init__(self, context: Any, request: Any) -> None:
        self._context = context
        self._has_limit = "max_tokens" in request.model_fields_set
        texts = [request.stop] if isinstance(request.stop, str) else request.stop or []
        encoded = (context.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        self.stops = [tokens for tokens in encoded if tokens]
        self.submitted: list[dict[str, Any]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def submit_request(self, **job: Any) -> Any:
        engine, name = self._context.engine, f"Prompt {len(self.submitted)}"
        prompt, samples = job["prompt_tokens"], job["n_generations"]
        if engine is not None:  # it is unloaded while new weights arrive
            try:
                limits.require_fit(
                    engine, name, prompt, job["max_tokens"] if self._has_limit else 1, samples
                )
                longest = max(map(len, self.stops), default=0)
                limits.require_room_for_stops(engine, name, len(self.stops), longest)
            except ValueError as error:
                raise _Refusal(status_code=400, detail=str(error)) from None
            room = min(limits.rooms(engine, len(prompt), samples).values())
            job["max_tokens"] = min(job["max_tokens"], room - len(prompt))
        if self.stops:
            job["stop_tokens"] = _Stops(job["stop_tokens"])
            job["stop_tokens"].each = self.stops
        self.submitted.append(job)
        return self._context.submit_request(**job)


async def complete(stock: Any, context: Any, request: Any) -> Any:
    gate = _Gate(context, request)
    response = await stock(gate, request)
    samples = [(job, sample) for job in gate.submitted for sample in job["future"].result()]
    for choice, (job, sample) in zip(response.choices, samples, strict=True):
        has_stopped = limits.has_stopped(job["prompt_tokens"] + sample.tokens, gate.stops)
        if len(sample.tokens) >= job["max_tokens"] and not has_stopped:
            choice.finish_reason = "length"
    return response


def execute_batch(stock: Any, context: Any, jobs: Sequence[Any]) -> None:
    own = copy.copy(context)
    own.engine = context.engine and _WithStops(context.engine, jobs)
    stock(own, jobs)


@dataclasses.dataclass
class _WithStops:
    """Stands in for the engine during one batch."""

    _engine: Any
    _jobs: Sequence[Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(self, requests: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        mended = [_with_stops(r, j.stop_tokens) for r, j in zip(requests, self._jobs, strict=True)]
        return self._engine.generate(mended, *args, **kwargs)


def _with_stops(request: Any, stops: Any) -> Any:
    if not isinstance(stops, _Stops):
        return request
    longest = max(map(len, stops.each))
    rows = np.array([[INVALID] * (longest - len(x)) + x for x in stops.each], np.int32)
    named = hax.named(rows, ("stop_seq", "position"))
    wishes = dataclasses.replace(request.decode_params, stop_tokens=named)
    return dataclasses.replace(request, decode_params=wishes)
