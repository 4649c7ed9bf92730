"""Time, memory, and the reach of the fast engines."""
