"""What every primitive is built on: the rank's context, safe points, and the one function in which a rank blocks."""
