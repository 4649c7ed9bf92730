"""One step: from the points and a bound to a loss and its gradient."""
