"""The command line. Exit status: 0 done, 2 the user's error, 1 anything else."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import foveate
from foveate.errors import FoveateError, UserError
from foveate.orchestrator import commands
from foveate.orchestrator.display import printable

_ON_A_CONFIG = {
    "train": (commands.train, "train; the same command again resumes"),
    "check": (
        commands.check,
        "try every row and reward and size the run, without weights or a GPU",
    ),
    "eval": (commands.evaluate, "score a model, a checkpoint or an endpoint on data.eval"),
    "serve": (commands.serve, "start a vLLM server for rollout.engine=server"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("foveate", description="GRPO for vision-language models.")
    parser.add_argument("--version", action="version", version=f"foveate {foveate.__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (command, purpose) in _ON_A_CONFIG.items():
        subparser = subparsers.add_parser(name, help=purpose, description=purpose)
        subparser.add_argument("source", metavar="CONFIG", help="a YAML file")
        subparser.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="like train.steps=20"
        )
        subparser.set_defaults(command=command)
    check = subparsers.choices["check"]
    check.add_argument("--gpus", type=int, help="plan for nodes with so many GPUs each")
    check.add_argument("--nodes", type=int, help="how many such nodes; the default is 1")
    check.add_argument("--gpu-gb", type=float, help="the memory of one GPU")
    exam = subparsers.choices["eval"]
    whom = exam.add_mutually_exclusive_group()
    whom.add_argument("--checkpoint", help="last, best or a step of the run in output")
    whom.add_argument("--endpoint", metavar="URL", help="an OpenAI-compatible server")
    exam.add_argument("--served-as", metavar="NAME", help="the model, if the endpoint has several")
    exam.add_argument("--samples", type=int, default=1, help="per row; 1, the default, is greedy")
    exam.add_argument("--passing", type=float, help="the reward that passes, for pass@k")
    exam.add_argument("--blind", action="store_true", help="again with blank and swapped images")
    exam.add_argument("--json", dest="json_file", metavar="FILE", type=Path, help="write it there")
    serve = subparsers.choices["serve"]
    serve.add_argument("--host", default="127.0.0.1", help="the default is loopback")
    serve.add_argument("--port", default=8000, type=int, help="the default is 8000")
    purpose = "write a checkpoint as a Hugging Face folder"
    export = subparsers.add_parser("export", help=purpose, description=purpose)
    export.add_argument("run", metavar="RUN_DIR", type=Path)
    export.add_argument("out", metavar="OUT_DIR", type=Path)
    export.add_argument("--checkpoint", default="last", help="last (the default), best, or a step")
    export.add_argument("--adapter", action="store_true", help="the LoRA adapter alone, unmerged")
    export.add_argument("--base", help="the model that the run began from, if it has moved")
    export.set_defaults(command=commands.export)
    purpose = "write RUN_DIR/report.html"
    report = subparsers.add_parser("report", help=purpose, description=purpose)
    report.add_argument("run", metavar="RUN_DIR", type=Path)
    report.set_defaults(command=commands.report)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    known, rest = parser.parse_known_args(argv)
    arguments = vars(known)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse leaves those that follow a flag
        arguments["overrides"] = [*arguments["overrides"], *rest]
    try:
        arguments.pop("command")(**arguments)
    except FoveateError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1
    return 0
