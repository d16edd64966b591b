"""What a call asks for and what it means. It knows no backend."""

from levattn.problem.paged import PagedProblem
from levattn.problem.record import LLAMA_LAYER as LLAMA_LAYER
from levattn.problem.record import Problem

AnyProblem = Problem | PagedProblem
