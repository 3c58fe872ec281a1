"""Text and records as people save them. `Corpus` is the one reader that every notebook uses."""
