"""Running functions and pytest tests on the ranks of a fresh job."""
