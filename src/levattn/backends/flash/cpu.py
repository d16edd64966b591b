"""What stands between a call and the compiled CPU kernel, which has every feature and size."""

from levattn.backends import limits as checks
from levattn.backends.install import load_failure
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    # Whoever has a GPU and asks for flash does not mean to train on the CPU.
    found = [] if environment.idle_gpu is None else [environment.idle_gpu]
    found += load_failure(environment)
    if problem.dtype == "float64":
        found.append(
            Objection(
                "needs float32, bfloat16 or float16, got float64",
                f"cast q to float32, or {checks.USE_AUTO}",
            )
        )
    return found
