"""What is done with a run folder, one file for each command."""
