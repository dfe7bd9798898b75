"""The loops that get a learner its data."""
