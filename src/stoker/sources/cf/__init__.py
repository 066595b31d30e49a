"""What the CF conventions, which NetCDF files follow, say that stored values mean. xarray is the reference.

The rules are read once for each variable, and applied with NumPy. xarray's own decoder takes one file's attributes a
call, chooses a date's dtype from the rows that it is given, and changes the warning filters, which threads share.
"""
