"""The release number, which clients and workers must share."""

__version__ = "0.2.0"
