"""Our side of each row, and its floor. Each file runs in a process of its own."""
