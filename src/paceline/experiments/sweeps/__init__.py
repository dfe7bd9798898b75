"""`paceline.sweep`: many runs, side by side."""
