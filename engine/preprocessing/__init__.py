"""From a tile's decoded pixels to the encoder's input: tissue rules, resizing and Macenko."""
