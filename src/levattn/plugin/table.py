"""Every change that levattn makes to Levanter. `levattn doctor` and docs/patches.md show it."""

from levattn.plugin.patching import Patch

# fmt: off
PATCHES = (
    Patch("levanter.config:parse", "parsing:parse",
          "Reads our keys, and starts a run with them", always=True),
    Patch("levanter.config:main", "runs:main",
          "Lets the runs that a program starts inherit its keys", always=True),
    Patch("levanter.trainer:initialize", "runs:initialize",
          "Starts a run with the keys that its config carries", always=True),
    Patch("levanter.trainer:TrainerConfig.initialize", "runs:initialize",
          "The same, for a program that initializes only its trainer config", always=True),
    Patch("jax.distributed:initialize", "runs:initialize_distributed",
          "Tells the other ranks of this one's card, install and settings"),
    Patch("levanter.layers.attention:dot_product_attention", "haliax_call:attend",
          "Routes the attention of Levanter's models"),
    Patch("levanter.grug.attention:attention", "grug_call:attend",
          "Routes the attention of Marin's models"),
    Patch("levanter.layers.attention:ragged_paged_attention", "paged_call:attend",
          "Routes the inference engine's attention"),
    Patch("levanter.grad_accum:microbatched", "microbatches:microbatched",
          "Neither logs nor refuses the trace of the whole batch, which never runs"),
    Patch("levanter.layers.kv_cache:kv_update_unified_prefix", "cache_write:write",
          "Writes the cache in one scatter, not in a loop over tokens"),
    Patch("levanter.eval_harness:LevanterHarnessLM.generate_until", "harness:generate_until",
          "Supplies an attribute without which the harness cannot generate"),
)
# fmt: on
