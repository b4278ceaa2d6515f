"""Preprocessing and labels as model publishers describe them."""
