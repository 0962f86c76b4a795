"""Each type's SIMD matmul takes seconds to compile, so the default tests leave these out.

They use the same tile as IQ2_S and MXFP4, and their definitions are always tested.
"""

SLOW_TYPES = "iq1_s", "iq1_m", "iq3_xxs", "iq3_s", "tq1_0", "tq2_0", "q1_0", "q2_0", "nvfp4"
