"""The `report` command, and the HTML page, statistics and figures that a study shares with it."""
