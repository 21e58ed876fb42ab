"""Programs that reproduce the figures in docs/performance.md."""
