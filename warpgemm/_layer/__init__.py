"""The rest of a transformer layer: its norms, and the queries, keys and values of its attention."""
