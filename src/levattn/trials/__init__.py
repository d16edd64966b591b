"""Made-up calls of each operation, judged by the oracle. The probe and `bench` run them.

A trial has a `problem`, and these:

    arguments            NumPy arrays, for the device of the caller's choice
    attend(runner, ...)  our side of `program`; `bench` has stock Levanter's
    program(attend)      a function of the arguments that runs every pass
    deviations(run)      from the oracle, where `run` is that program
"""
