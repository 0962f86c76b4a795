import platform
import subprocess
import sys

import pytest

# In a process of its own, since malloc's behaviour depends on everything that it has seen.
LAYERS = """
import resource
import numpy as np
from refengine.kernels.api import kernel_set

kernel_set("fast", 1)
for layer in range(21):
    if layer == 1:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [np.ones((512, 1536), np.float32) for _ in range(4)]
    del activations
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's malloc")
def test_a_layer_reuses_the_pages_of_the_one_before():
    n_faults = int(subprocess.check_output([sys.executable, "-P", "-c", LAYERS]))
    assert n_faults < 3072  # the pages of one layer
