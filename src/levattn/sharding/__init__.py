"""Gives each device its share of a call. XLA would gather a bare custom call's operands."""
