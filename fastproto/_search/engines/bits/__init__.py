"""The engine that counts bits, for the Hamming and Jaccard distances."""
