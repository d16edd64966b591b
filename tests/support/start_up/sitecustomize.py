"""For the suite's processes. JAX and Levanter make so many objects that Python would spend a fifth
of its time looking for garbage."""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)  # or the last collection takes a process with Levanter two seconds
