"""The options of `serve` that set where results are sent, and in which form."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stainline.cli import options

if TYPE_CHECKING:
    from stainline.service.delivery.routing import DeliveryRouter

_SECRET_ENV_VAR = "STAINLINE_WEBHOOK_SECRET"
_HL7_HEADER_FIELDS = {"sending_facility": 4, "receiving_application": 5, "receiving_facility": 6}

add_delivery_options = options.combine_options(
    click.option(
        "--accession",
        metavar="PATTERN",
        default="",
        help="A regular expression for a slide's whole name, whose group is the accession "
        "number. Slides with the same number are one case.",
    ),
    click.option(
        "--shadow", is_flag=True, help="Score and record, but send nothing, for a trial period."
    ),
    click.option("--webhook", metavar="URL", default="", help="POST each result here, as JSON."),
    click.option(
        "--webhook-secret-file",
        type=options.EXISTING_FILE,
        help=f"A file with the signing secret.  [default: the variable {_SECRET_ENV_VAR}]",
    ),
    click.option(
        "--mllp", metavar="HOST:PORT", default="", help="Send each result here, as HL7 ORU^R01."
    ),
    *(
        click.option(
            f"--hl7-{name.replace('_', '-')}", metavar="NAME", default="", help=f"MSH-{number}."
        )
        for name, number in _HL7_HEADER_FIELDS.items()
    ),
    click.option(
        "--hl7-code",
        metavar="NAME=CODE",
        multiple=True,
        help="Replace an observation's code, as in 'isMSIH_CALL=123^MSI screen^L'. Repeatable.",
    ),
)


def pop_delivery_router(values: dict[str, Any]) -> "DeliveryRouter":
    """Remove the delivery options from `values`, and return the router that they describe."""
    from stainline.service.delivery.hl7_profile import Hl7Profile
    from stainline.service.delivery.routing import DeliveryRouter

    secret_path = values.pop("webhook_secret_file")
    secret = read_secret(secret_path, _SECRET_ENV_VAR)
    if secret_path and not (secret and values["webhook"]):
        raise click.UsageError("--webhook-secret-file needs --webhook and a non-empty file")
    header_options = {name: values.pop(f"hl7_{name}") for name in _HL7_HEADER_FIELDS}
    profile = Hl7Profile.from_options(**header_options, codes=values.pop("hl7_code"))
    if profile != Hl7Profile() and not values["mllp"]:
        raise click.UsageError("the --hl7 options need --mllp")
    routing = {name: values.pop(name) for name in ("webhook", "mllp", "accession", "shadow")}
    return DeliveryRouter(**routing, secret=secret, hl7_profile=profile)


def read_secret(path: Path | None, variable: str) -> str:
    return (path.read_text(errors="replace") if path else os.environ.get(variable, "")).strip()
