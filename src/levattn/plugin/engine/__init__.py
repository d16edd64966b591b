"""Repairs and speed-ups of Levanter's inference engine. `plugin/table.py` says where each goes."""
