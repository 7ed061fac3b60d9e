"""Other frameworks' operators, with their own conventions, for porting models."""

from jdrop.compat import ascend, mxnet, paddle

__all__ = ["ascend", "mxnet", "paddle"]
