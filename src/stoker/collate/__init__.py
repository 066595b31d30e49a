"""Turning rows of uneven length into rectangles."""
