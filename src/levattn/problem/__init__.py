"""What a call asks for and what it means. It knows no backend."""

from levattn.problem.paged import PagedProblem
from levattn.problem.record import LLAMA_LAYER, Problem

__all__ = ["LLAMA_LAYER", "AnyProblem", "PagedProblem", "Problem"]

AnyProblem = Problem | PagedProblem
