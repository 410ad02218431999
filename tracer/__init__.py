"""Bytecode in; graphs, guards and effects out; and the cache of translations."""
