"""Zip and tar archives, read in place. A member's path is the archive's with its name joined on."""
