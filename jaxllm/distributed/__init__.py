"""Device meshes, and the processes that share a model."""
