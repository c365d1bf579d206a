"""Reinforcement learning: rollouts, objectives, the loop and checkpoints.

`normfast.train` names both this package and its main function, and importing a submodule binds the
name to the package. So the package itself can be called, and `help` shows the function.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from normfast.train.loop import TrainResult, train

__all__ = ["TrainResult", "train"]


class _CallableModule(ModuleType):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.train(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Import the loop, and so transformers, on first use. `inspect` asks for the signature."""
        if name not in (*__all__, "__signature__"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        loop = importlib.import_module(f"{__name__}.loop")
        return getattr(loop if name in __all__ else loop.train, name)

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self.train.__doc__


sys.modules[__name__].__class__ = _CallableModule
