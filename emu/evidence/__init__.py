"""What a job keeps in shared memory for diagnosis, and the snapshot that is taken of it."""
