"""`convert`, `revert` and `report`, and the search for blocks that the compile backend shares."""
