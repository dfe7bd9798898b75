"""What the algorithms share: the update, the loops, settings and the run folder."""
