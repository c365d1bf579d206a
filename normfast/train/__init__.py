"""Rollouts, objectives, the loop and checkpoints.

`normfast.train` names both this package and its main function, and importing a submodule binds the
name to the package. So the package itself can be called.
"""

import sys
from types import ModuleType

from normfast.train.loop import TrainResult, train

__all__ = ["TrainResult", "train"]
__wrapped__ = train  # for inspect.signature


class _CallableModule(ModuleType):
    __call__ = staticmethod(train)


sys.modules[__name__].__class__ = _CallableModule
