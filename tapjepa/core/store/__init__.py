"""The work folder: its tokens, its runs, and what each was made from."""
