"""Formulas made from formulas: gradients, forward derivatives and batches of calls."""
