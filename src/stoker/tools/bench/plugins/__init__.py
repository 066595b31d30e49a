"""Running plugins that were written for DLIO, under the names that they import."""
