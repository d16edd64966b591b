"""State that is part of every jit cache key. A plain global would leave cached traces stale."""

import jax

settings = jax.make_user_context(None)
"""What `levattn.enable` set."""

rehearsal = jax.make_user_context(None)
"""Set while `dispatch.rehearse` collects decisions."""
