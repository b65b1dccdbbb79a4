"""Stream speech corpora into PyTorch training."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that the command
# line and conversion jobs do without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
