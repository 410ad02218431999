"""Graph in, executable out."""
