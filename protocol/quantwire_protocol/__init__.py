"""What clients and the server agree on: tensors, ops, errors and codecs. No torch and no I/O."""

VERSION = "0.1.0"
