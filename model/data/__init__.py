"""Events, vocabularies, sequences, graphs and the snapshot format."""
