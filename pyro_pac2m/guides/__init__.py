"""Guides and networks that suit these losses."""
