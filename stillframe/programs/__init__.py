"""Saved programs: a graph and its weights in one file, which runs without the model's source."""

from stillframe.programs.program import Program, load_program, save_program

__all__ = ["Program", "load_program", "save_program"]
