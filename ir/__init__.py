"""Typed, pure graphs; the ops that they are made of; differentiation and rewriting."""
