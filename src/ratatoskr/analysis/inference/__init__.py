"""Write a profile from the evidence in a recording."""
