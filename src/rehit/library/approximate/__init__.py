"""Reuse for inputs that are alike but not equal. Each way is chosen by name, with `match=`."""
