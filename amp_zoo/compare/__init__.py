"""Compare finished runs with fp32's: is a precision safe, and what does it save? Needs no torch."""
