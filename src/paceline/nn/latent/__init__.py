"""Dreamer's networks. Most have two forms: `v3=False` follows Dreamer (2020), and `v3=True` DreamerV3."""
