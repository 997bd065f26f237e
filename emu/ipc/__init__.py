"""Named POSIX objects: semaphores, mutexes, segments and files, their names and their cleanup."""
