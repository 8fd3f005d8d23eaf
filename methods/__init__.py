"""The shipped methods. Every module or package here is imported while planning, and so imports no torch."""
