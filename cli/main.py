"""The `explorank` command. Each subcommand imports its libraries when it runs, so that `--help` is fast."""

import os
import sys

import click

from explorank.cli.evaluate import evaluate
from explorank.cli.fit import fit
from explorank.cli.offpolicy import offpolicy, replay
from explorank.cli.report import report
from explorank.cli.serve import serve
from explorank.cli.simulate import recover, simulate
from explorank.cli.train import train
from explorank.cli.transfer import export, import_


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="explorank")
def explorank() -> None:
    """Rank items for a user by their predicted rating and its uncertainty."""


explorank.add_command(serve)
explorank.add_command(train)
explorank.add_command(evaluate)
explorank.add_command(fit)
explorank.add_command(recover)
explorank.add_command(report)
explorank.add_command(simulate)
explorank.add_command(import_)
explorank.add_command(export)
explorank.add_command(replay)
explorank.add_command(offpolicy)


def main() -> None:
    """Run the command. An expected error prints one line, and exits with 2 for invalid input or else 1."""
    # The matrices are small, so parallelism is by process or by user instead of in BLAS.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        explorank()
    except Exception as error:
        from explorank.models.errors import ExplorankError, InputError

        if not isinstance(error, ExplorankError | OSError):
            raise
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
