"""Neural networks: their scores, their steps, and the peers."""
