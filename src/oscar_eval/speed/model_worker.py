"""One setting of `bench model`. It drives SGLang's model runner as SGLang's own one-batch benchmark does."""

from typing import Any

from sglang.benchmark import model_batch
from sglang.srt.server_args import PortArgs, prepare_server_args

from oscar_kv.errors import OscarError

_WARM_UP = 4  # steps
_REPEATS = 3


def load_runner(flags: list[str]) -> Any:
    arguments = prepare_server_args(flags)
    if arguments.tp_size * arguments.dp_size > 1:
        raise OscarError("This benchmark runs on one GPU. Leave out the parallel sizes.")
    arguments.resolve_once()
    model_batch._set_envs_and_config(arguments)
    return model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner
