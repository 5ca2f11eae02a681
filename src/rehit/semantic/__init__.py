"""Answers a question from the entry of a paraphrase, under an error budget that is measured."""
