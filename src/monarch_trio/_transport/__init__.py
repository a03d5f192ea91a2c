"""Links between processes, and the shared memory that travels beside them."""
