"""A few kinds of picture, each drawn as text and as HTML.

panels.py    what can be drawn
spelling.py  tokens, as text that can be read
cell_map.py  a cache's cells, as one of those panels
as_text.py   for a terminal
as_html.py   for a browser or a notebook, with templates/
"""
