"""Weight sync through a folder or a bucket. docs/format.md has the layout."""
