"""The selector, in the short form that tests want."""

from levattn import request
from levattn.plugin import stock_kernels
from levattn.selection import choice

STOCK = stock_kernels.named("loop")


def select(problem, machine, backend="auto", **question):
    """Pass `stock=STOCK` for a call that comes from Levanter."""
    return choice.select(choice.Question(problem, request.parse(backend), **question), machine)
