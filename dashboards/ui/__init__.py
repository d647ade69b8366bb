"""A read-only web view of every search in a store or database."""
