"""Which variables belong to an optimizer or a metric, in any generation of Keras."""

from collections.abc import Iterable
from typing import Any

from bundle._core.roles import Role


def training_roles(objects: Iterable[Any]) -> dict[int, Role]:
    """The roles of the variables that only training needs, by their `id`."""
    roles: dict[int, Role] = {}
    for owner in objects:
        kind = type(owner)
        if hasattr(kind, "apply_gradients") or hasattr(kind, "update_state"):
            role = Role.SLOT if hasattr(kind, "apply_gradients") else Role.COUNTER
            variables = getattr(owner, "variables", ())
            variables = variables() if callable(variables) else variables
            # Keras 2 does not list the learning rate.
            roles |= dict.fromkeys(map(id, [*variables, *vars(owner).values()]), role)
    return roles
