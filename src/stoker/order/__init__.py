"""Which rows come when. Pure arithmetic: no I/O and no threads.

Saved states depend on every result here, so none may depend on NumPy's generators or on ties in a sort.
"""
