"""Matrix products and convolutions that are faster than eager's and add in eager's order."""
