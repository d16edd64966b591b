"""Made-up calls of each operation, judged by the oracle: for the probe, timing and the commands.

An operation's module has:

    EVERY_FEATURE        small problems that cover all its features, the most usual first
    small(problem)       small problems that run the same variants of a kernel
    bounded(problem)     a share of the problem that fits beside a model
    Trial(problem, median length of a document)

A trial has a `problem`, and these:

    arguments            NumPy arrays, for the device of the caller's choice
    attend(runner, ...)  our side of `program`; Levanter's kernels have their own
    program(attend)      a function of the arguments that runs every pass
    deviations(run)      from the oracle, where `run` is that program
"""
