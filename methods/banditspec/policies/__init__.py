"""The policies, which choose each round's drafter and draft length."""
