"""Fast, readable reinforcement learning on PyTorch.

`__init__.pyi` lists the public names. Each is imported when first used, so that env workers and
`paceline --help` never load torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
