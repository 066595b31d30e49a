"""Reader plugins: the class to derive from, and three examples.

`stoker.open` reads these three formats much faster without a reader. Subclass one to change what a sample is.
"""

from stoker.readers._hdf5 import HDF5Reader
from stoker.readers._npz import NPZReader
from stoker.readers._tfrecord import TFRecordReader
from stoker.views.plugins.reader import FormatReader

__all__ = ["FormatReader", "HDF5Reader", "NPZReader", "TFRecordReader"]
