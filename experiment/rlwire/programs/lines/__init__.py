"""The line protocol: agents and environments that read and write one JSON object a line."""
