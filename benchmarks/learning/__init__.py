"""Train what docs/results.md reports, and rewrite that page's tables and curves."""
