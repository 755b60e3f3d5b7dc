"""`doctor` and `demo`, which check a new installation."""

import shlex
from pathlib import Path

import click

from stainline.cli import options


@click.command("doctor")
@click.argument("bundle", type=options.ANY_PATH, required=False)
def run_doctor(bundle: Path | None) -> None:
    """Check this installation, and a BUNDLE if one is given."""
    from stainline.engine.scoring.diagnostics import run_diagnostics

    failed = False
    for finding in run_diagnostics(bundle):
        click.echo(finding)
        failed |= finding.state == "failed"
    if failed:
        raise click.exceptions.Exit(1)


@click.command("demo")
@click.option("--encoder", default="timm/resnet18.a1_in1k", show_default=True, metavar="NAME")
@options.add_output_option("Directory for the slides, models and results.", default="demo")
@click.pass_context
def run_demo(context: click.Context, encoder: str, output_directory: Path) -> None:
    """Generate a small cohort, then extract, train, add a tumour classifier, and score."""
    import stainline.export.exporter  # noqa: F401 - Fail early if the train extra is missing.
    from stainline.benchmarks import demo

    counts = (
        f"{demo.TRAINING_PATIENT_COUNT} slides to train on and {demo.NEW_PATIENT_COUNT} to score"
    )
    click.echo(f"Generating {counts}, in {output_directory}", err=True)
    demo.write_cohorts(output_directory)
    root = context.find_root().command
    for arguments in demo.build_demo_commands(output_directory, encoder):
        click.secho(f"\n$ stainline {shlex.join(arguments)}", bold=True, err=True)
        if code := root.main(arguments, "stainline", standalone_mode=False):
            context.exit(code)
    click.echo(f"\n{(output_directory / 'scores' / 'patients.csv').read_text(encoding='utf-8')}")
    click.echo(demo.NOT_CLINICAL_NOTICE)


COMMANDS = (run_doctor, run_demo)
