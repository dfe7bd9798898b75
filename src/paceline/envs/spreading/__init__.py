"""Moves some of a running batch's envs to worker processes, where that cannot change the data."""
