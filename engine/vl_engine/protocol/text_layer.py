"""The form of `Media.text_layer`: a page's words, with a character between each two that says how they lie."""

SPACE = " "
WIDE_GAP = "\t"  # as between the cells of a table
WRAP = "\r"  # a line ends, and its paragraph goes on
HYPHEN = "\v"  # a line ends in a hyphen, which is left out
BLOCK_END = "\n"  # a paragraph, a heading or a table's row ends

SEPARATORS = SPACE + WIDE_GAP + WRAP + HYPHEN + BLOCK_END
MAX_CHARACTERS = 2**17  # of all a prompt's pages
