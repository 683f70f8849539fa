"""On a node's PYTHONPATH, lets policies take GPUs that exist only in Ray's books."""

import sys

if any("default_worker" in argument for argument in sys.orig_argv):
    from unpatch.actors import gpus

    gpus.device = lambda has_gpu: "cpu"
