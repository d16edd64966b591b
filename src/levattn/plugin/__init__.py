"""All that knows Levanter. Importing it applies the patches, and imports neither Levanter nor JAX.

So the start-up hook, `enable`, `configure` and a config that is unpickled each load the plugin by
importing it. A patched function does what it did before until a run asks for levattn.
"""

from levattn.plugin import patching, table

patching.apply(table.PATCHES)
