"""Writes the manual's tables from the CSV files in results/."""
