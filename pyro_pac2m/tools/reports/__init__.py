"""Tables for a report: effects, rows and totals, with intervals."""
