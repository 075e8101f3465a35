"""`outcomes`: what the users did after they were given their lists."""
