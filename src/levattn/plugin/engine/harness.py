"""Lets the evaluation harness run a task that generates."""

import copy
from typing import Any


def generate_until(stock: Any, harness: Any, *args: Any, **kwargs: Any) -> Any:
    own = copy.copy(harness)
    if not hasattr(own, "compute_axis_resources"):  # it reads this name, and sets the other
        own.compute_axis_resources = own.axis_resources
    if not callable(own.tokenizer):  # `train_lm` passes Marin's, and it calls it as Transformers'
        own.leader = copy.copy(own.leader)
        own.leader.tokenizer = own.tokenizer.as_hf_tokenizer()
    # It keeps one sample a request, but would take a request's second for the next one's first.
    own._modify_gen_kwargs = lambda options: harness._modify_gen_kwargs(options) | {"n": 1}
    return stock(own, *args, **kwargs)
