"""Results as people read them: the HTML pages, and the wording they share with the terminal."""
