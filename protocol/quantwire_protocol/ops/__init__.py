"""The table of ops. Routes, schemas, model metadata and the SDK's steps all derive from these models."""

# An op joins the table, and these exports, by being defined. This order is the table's.
# ruff: noqa: F403, I001
from quantwire_protocol.ops.base import *
from quantwire_protocol.ops.scales import *
from quantwire_protocol.ops.norms import *
from quantwire_protocol.ops.quantize import *
from quantwire_protocol.ops.embeddings import *
from quantwire_protocol.ops.weights import *
from quantwire_protocol.ops.chain import *
