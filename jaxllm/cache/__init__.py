"""The paged KV cache: its pages and prefix cache on the host, and its pool on the devices."""
