"""Whether intervals, verdicts and diagnoses hold."""
