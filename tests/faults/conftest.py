import sys

import torch

# A process that has used an accelerator cannot fork, and the caps on memory are Linux's.
if sys.platform != "linux" or torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]
