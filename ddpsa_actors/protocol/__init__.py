"""The messages of a round, and the three kinds of actor that exchange them."""
