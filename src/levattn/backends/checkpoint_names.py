"""Names that a remat policy can save, so that backward does not run attention's forward again."""

OUTPUT = "attention_output"
LOG_SUM_EXP = "attention_lse"
