"""Brings any graph into one shape: a free batch axis, fixed sides and no arithmetic on shapes."""
