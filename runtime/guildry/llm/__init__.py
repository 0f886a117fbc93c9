"""Models, tools and approvals, and the journal that keeps them from being repeated."""
