"""Compute only the real tokens of a padded batch, for --unpad.

`step` runs these in order:

1. `tokens` follows the two axes of the mask to every tensor that has them. It compares sizes with
   `sizes`, and `polarity` refuses a mask in which 0 marks the real tokens.
2. `readers` finds the nodes that mix tokens but may leave the padding unread, such as a masked
   attention. From there and from the outputs, `analysis.demand` finds the padding that is unread.
3. `flags` builds a test of each such node, which runs in the result. A sequence whose padding is
   read after all is computed whole.
4. `packing` rebuilds the nodes that work token by token, on a list of only the needed tokens.

A value is called late if it depends on a product of tokens, and else early. The tests read only
early values, so that they can run before the first product.
"""
