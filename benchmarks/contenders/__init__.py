"""One module for each library. A function in it sets up the case of that name."""
