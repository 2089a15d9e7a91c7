"""Tool calling, scored on the Berkeley Function Calling Leaderboard (BFCL)."""
