"""Saves and restores the plain attributes of envs and their wrappers, without pickle."""
