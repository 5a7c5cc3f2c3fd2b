"""Runs inside the sandbox, without this package: sets the limits, says that it has started, runs the program."""

import json
import os
import resource
import site
import sys
import types


def main() -> None:
    settings = json.loads(sys.argv.pop())
    with open(settings["program"], "rb") as file:
        source = file.read()
    for name, wanted in settings["limits"].items():
        kind = getattr(resource, name)
        ceiling = resource.getrlimit(kind)[1]
        # The second between the soft and the hard limit lets SIGXCPU, which names the cause, come before SIGKILL.
        pair = [wanted, wanted + (name == "RLIMIT_CPU")]
        soft, hard = (value if ceiling == resource.RLIM_INFINITY else min(value, ceiling) for value in pair)
        try:
            resource.setrlimit(kind, (soft, hard))
        except ValueError:
            if sys.platform == "linux":  # macOS refuses some, and has no sandbox to begin with
                raise
    sys.path += settings["packages"]
    site.setquit()  # contest programs call exit()
    program = types.ModuleType(settings["name"])
    sys.modules[program.__name__] = program
    os.write(settings["started"], b"1")
    os.close(settings["started"])
    exec(compile(source, "<program>", "exec"), vars(program))


if __name__ == "__main__":
    main()
