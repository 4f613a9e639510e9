"""Small models, data and host drivers, shared by the tests, the benchmarks and the demo. Not in the wheel."""
