"""Everything about a build that is decided before the repository is touched: graphs, precisions and plan builds."""
