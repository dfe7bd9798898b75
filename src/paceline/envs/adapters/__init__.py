"""Other libraries' simulators as batched envs. Their reset conventions end here."""
