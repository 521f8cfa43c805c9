"""What every other part needs: bits, torch's ambient state, graphs and files."""
