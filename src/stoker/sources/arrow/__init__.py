"""Parquet, Arrow files and tables in memory. Only `tables` can be imported without pyarrow."""
