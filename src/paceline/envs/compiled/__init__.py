"""Steps a user's Gymnasium envs by compiled code, and checks that code beside their Python class."""
