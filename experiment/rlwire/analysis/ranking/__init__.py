"""Groups configurations by task, and scores, ranks and compares them."""
