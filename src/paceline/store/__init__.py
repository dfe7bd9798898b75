"""What a run keeps on disk: its folder, config, checkpoints and metrics."""
