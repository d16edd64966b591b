"""What tests need to start other processes on this machine."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", "jax", "levanter.main.train_lm"])


def forked(function, *arguments, **variables):
    """Its result in a new process, which has imported JAX and any Levanter but started no backend.

    That spares the seconds of those imports. JAX has read its own variables by then.
    """
    with ProcessPoolExecutor(1, _FORKS) as process:
        return process.submit(_call, os.environ | variables, function, arguments).result()


def _call(variables, function, arguments):
    os.environ.clear()
    os.environ.update(variables)
    return function(*arguments)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
