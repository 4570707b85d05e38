"""Prefix caching for a server's scheduler: which blocks a request holds, and which it can reuse."""

from jaxkv._prefix.pool import BlockPool

__all__ = ["BlockPool"]
