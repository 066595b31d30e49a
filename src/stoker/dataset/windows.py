from stoker import arguments, messages
import numpy as np
from stoker.views.sliding import Sliding
def sliding(child, size, stride, by, offsets, across_files):
    return Sliding(child, size, stride, bool(across_files))
