"""Envs of several agents, as batches in which a row is one whole game."""
