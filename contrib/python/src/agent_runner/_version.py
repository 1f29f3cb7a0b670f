# Code generated from rpc.discover by `make generate-python`. DO NOT EDIT.
__version__ = "0.1.0"
