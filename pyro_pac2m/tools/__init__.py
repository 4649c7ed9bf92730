"""What users call to get an answer: fit, compare, tune, diagnose, summary and totals."""
