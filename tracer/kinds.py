"""`isinstance` asks an object for its `__class__`, which can run the user's code. This does not."""

from typing import TYPE_CHECKING

__all__ = ["is_a"]

if TYPE_CHECKING:
    from builtins import isinstance as is_a
else:

    def is_a(value, kinds):
        return issubclass(type(value), kinds)
