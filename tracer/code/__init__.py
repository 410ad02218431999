"""Everything that knows about bytecode, and so about the version of CPython."""
