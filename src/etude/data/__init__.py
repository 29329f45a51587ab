"""Reading task files, in the formats and layouts that people save them in."""
