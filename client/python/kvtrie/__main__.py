"""The subcommands of `kvtrie` that need PyTorch."""

import argparse
import sys
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(prog="kvtrie")
    commands = parser.add_subparsers(dest="command", required=True)
    calibrate = commands.add_parser("calibrate", description="Make the profile that lossy qualities need.")
    calibrate.add_argument("model", metavar="MODEL", help="a Hugging Face name, or a folder")
    calibrate.add_argument(
        "--text",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="a .txt or .jsonl file, or a folder of them; without it the model samples its own text",
    )
    calibrate.add_argument("--output", type=Path, metavar="PROFILE", required=True, help="the file to write")
    calibrate.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    calibrate.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="how much text to use (default: 300000 drawn from --text, or 60000 sampled)",
    )
    arguments = parser.parse_args()

    try:
        from kvtrie.calibration.command import run  # Late, so that --help need not wait for PyTorch.

        run(arguments.model, arguments.text, arguments.output, arguments.device, arguments.max_tokens)
    except ModuleNotFoundError as error:
        sys.exit(f"kvtrie calibrate: {error}: install kvtrie[transformers]")
    except (OSError, ValueError) as error:
        sys.exit(f"kvtrie calibrate: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
