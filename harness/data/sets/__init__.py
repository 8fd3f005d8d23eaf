"""The shipped data sets. Every module here is imported while planning, so none imports anything heavy at the top."""
