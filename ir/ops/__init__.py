"""Every primitive, each declared once."""
