"""How well each loss and guide predicts."""
