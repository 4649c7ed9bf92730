"""Turns data, however they are held, into parts whose losses average to that of all rows."""
