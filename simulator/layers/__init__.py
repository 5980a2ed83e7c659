"""The ledger: each layer as a list of operators."""
