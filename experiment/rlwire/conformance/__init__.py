"""The rules of the protocol that `rlwire check` tests. `suite.RULES` lists them."""
