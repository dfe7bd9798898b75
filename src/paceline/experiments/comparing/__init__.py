"""`paceline.compare`: which of several groups of runs did better, and how sure that is."""
