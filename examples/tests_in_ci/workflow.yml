# A GitHub Actions workflow, to be saved under .github/workflows/. It needs no API key and calls no provider.
name: Tests
on: [push, pull_request]
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install openai pytest ./vendor/rehit # a clone of rehit
      - run: pytest
