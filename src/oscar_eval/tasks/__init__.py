"""The paper's benchmarks. `run` asks a model through `runners`, grades with `suites` and keeps all in a `folder`."""
