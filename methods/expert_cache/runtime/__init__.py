"""The live cache: slots, the link that fills them, and the predictors."""
