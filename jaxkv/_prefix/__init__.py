"""`BlockPool`: plain Python that deals in block ids, and never touches a cache."""
