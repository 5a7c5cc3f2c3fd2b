"""The paper's benchmarks. `run` asks a model through `runners`, grades with `tasks` and keeps all in a `folder`."""
