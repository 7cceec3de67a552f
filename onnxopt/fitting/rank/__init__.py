"""Keep every tensor to --max-rank axes.

A tensor of more axes gets a stand-in: any tensor that has the same elements in the same order.
Each node around it is built anew on views of the stand-ins, in which neighbouring axes that the
node treats alike are merged.
"""
