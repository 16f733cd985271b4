"""The subcommands of `kvtrie` that are written in Python. Each is imported late, so that --help need not wait."""

import argparse
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from kvtrie.events import settings as events_settings
from kvtrie.prompts import flags as prompt_flags
from kvtrie.proxy import settings as proxy_settings

_PAST_THE_LIMIT = 3  # An exit status. 1 is an error, and 2 a bad flag.
_QUESTIONS_HELP = 'a JSON Lines file of "question", "answers" and "passage"'
_DEVICE_HELP = "cpu, cuda, cuda:N, or auto to spread the model over all devices (default: a GPU if there is one)"


def _add_model_and_text(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    command.add_argument(
        "--text",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="a .txt or .jsonl file, or a folder of them; without it the model samples its own text",
    )
    command.add_argument("--device", help=_DEVICE_HELP)


def _add_calibrate(command: argparse.ArgumentParser) -> None:
    _add_model_and_text(command)
    command.add_argument(
        "--publish", metavar="ADDRESS", help="make it the current profile of the cluster that has a node at HOST:PORT"
    )
    command.add_argument("--output", type=Path, metavar="PROFILE", help="the file to write")
    command.add_argument("--questions", type=Path, metavar="FILE", help=f"also keep the bounds on {_QUESTIONS_HELP}")
    command.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="how much text to use (default: 300000 drawn from --text, or 60000 sampled)",
    )


def _calibrate(arguments: argparse.Namespace) -> None:
    from kvtrie.calibration.command import run

    given = arguments.model, arguments.text, arguments.output, arguments.device, arguments.max_tokens
    run(*given, publish=arguments.publish, questions=arguments.questions)


def _names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip().lower() for name in text.split(","))
    return () if names == ("none",) else names


def _lengths(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, _names(text)))
    except ValueError:
        raise argparse.ArgumentTypeError("write whole numbers with commas between, such as 256,8000, or none") from None


def _add_evaluate(command: argparse.ArgumentParser) -> None:
    _add_model_and_text(command)
    add = command.add_argument
    add("--profile", type=Path, help="from kvtrie calibrate; without it the rows that need one are skipped")
    add(
        "--documents",
        type=int,
        metavar="N",
        help="how many documents to score, at most (default: 24, or 8 with --endpoint)",
    )
    add("--questions", type=Path, metavar="FILE", help=f"also score the answers to {_QUESTIONS_HELP}")
    add("--question-count", type=int, metavar="N", help="how many of them to ask, at most (default: 300)")
    add(
        "--codecs",
        type=_names,
        metavar="A,B",
        help="our rows, or none: exact, exact-profile, turbo, turbo-BITS, turbo-KEYS/VALUES, high, medium, low, "
        "QUALITY-no-ids, raw (default: exact,exact-profile,turbo,high,medium,low,high-no-ids)",
    )
    add(
        "--baselines",
        type=_names,
        metavar="A,B",
        help="fp8, turboquant, turboquant-BITS, kivi, gear, kvsharer, commvq, aqua-kv, cachegen, kvtc, expected-kv, "
        "or none (default: all)",
    )
    add(
        "--baseline-text",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="text to fit kvsharer, commvq, aqua-kv, cachegen and kvtc on; without it they are skipped",
    )
    add("--baseline-tokens", type=int, metavar="N", help="how much of it to use, at most (default: 120000)")
    add("--lengths", type=_lengths, metavar="A,B", help="prompt lengths to compare, or none (default: 256,1024,8000)")
    add("--kv-dtype", metavar="TYPE", help="score a model whose cache is float8_e4m3fn or float8_e5m2")
    add(
        "--kv-scales",
        metavar="SCALES",
        help="that cache's scales: a number, a JSON file with a pair for each layer, or max to fit them to --text "
        "(default: 1)",
    )
    add("--json", type=Path, metavar="FILE", help="also write every figure as JSON")
    add("--plot", type=Path, metavar="FILE", help="also plot size against quality, as .svg or .png")
    add("--keep-work", action="store_true", default=None, help="keep each row's results, for later runs to reuse")
    add = command.add_argument_group(
        "through a running vLLM", "MODEL is the name that it serves. Also takes --text, --documents and --json."
    ).add_argument
    add("--endpoint", type=proxy_settings.server_url, metavar="URL", help="score the quality that its connector has")
    add("--max-kl", type=float, metavar="X", help="exit with status 3 past this (default: the cap of that quality)")


def _evaluate(arguments: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(arguments).items() if name != "command" and value is not None}
    if "endpoint" in given:
        _evaluate_endpoint(given)
        return
    if "max_kl" in given:
        raise ValueError("--max-kl needs --endpoint")

    from kvtrie.evaluation.command import run
    from kvtrie.evaluation.request import Request

    run(Request(**given))


def _evaluate_endpoint(given: dict[str, Any]) -> None:
    from kvtrie.evaluation.endpoint.command import Request, run

    if others := sorted(given.keys() - {field.name for field in fields(Request)}):
        raise ValueError(
            f"--{others[0].replace('_', '-')} does not go with --endpoint, which scores the server as it is"
        )
    if "text" not in given:
        raise ValueError("--endpoint needs --text")
    if not run(Request(**given))["passed"]:
        sys.exit(_PAST_THE_LIMIT)


def _explain(arguments: argparse.Namespace) -> None:
    from kvtrie.explain import run

    run(arguments)


def _events(arguments: argparse.Namespace) -> None:
    from kvtrie.events.command import run

    run(events_settings.Settings.of(arguments))


def _pin(arguments: argparse.Namespace) -> None:
    from kvtrie.prompts import pins

    (pins.pin if arguments.command == "pin" else pins.unpin)(arguments)


def _lookup(arguments: argparse.Namespace) -> None:
    from kvtrie.prompts.serve import run

    run(arguments)


def _proxy(arguments: argparse.Namespace) -> None:
    from kvtrie.proxy.command import run

    run(proxy_settings.Settings.of(arguments))


def main() -> None:
    parser = argparse.ArgumentParser(prog="kvtrie")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_calibrate(commands.add_parser("calibrate", description="Make the profile that lossy qualities need."))
    _add_evaluate(commands.add_parser("evaluate", description="Measure each codec's size and quality on a model."))
    events_settings.add_flags(commands.add_parser("events", description="Tell routers which blocks the cluster holds."))
    prompt_flags.add_explain(commands.add_parser("explain", description="Say why a prompt misses."), _DEVICE_HELP)
    prompt_flags.add_pin(commands.add_parser("pin", description="Keep a vLLM prompt from eviction and expiry."))
    prompt_flags.add_pin(commands.add_parser("unpin", description="Take a prompt's pin away."))
    prompt_flags.add_lookup(commands.add_parser("lookup", description="Tell routers how much of a prompt is cached."))
    proxy_settings.add_flags(commands.add_parser("proxy", description="Serve OpenAI's API by prefill, then decode."))
    arguments = parser.parse_args()

    run, extra = {
        "calibrate": (_calibrate, "kvtrie[transformers]"),
        "evaluate": (_evaluate, "kvtrie[transformers]"),
        "events": (_events, "kvtrie[events]"),
        "explain": (_explain, "kvtrie[prompts] for vLLM, or else kvtrie[transformers]"),
        "pin": (_pin, "kvtrie[prompts]"),
        "unpin": (_pin, "kvtrie[prompts]"),
        "lookup": (_lookup, "kvtrie[prompts]"),
        "proxy": (_proxy, "kvtrie[proxy]"),
    }[arguments.command]
    try:
        run(arguments)
    except ModuleNotFoundError as error:
        sys.exit(f"kvtrie {arguments.command}: {error}: install {extra}")
    except (OSError, ValueError) as error:
        sys.exit(f"kvtrie {arguments.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
