"""`refengine convert`"""

from pathlib import Path

import click

from refengine.system.partial_files import descriptor_named
from refengine.weights.hub import find_folder

from . import options
from .terminal import report


@click.command()
@options.model
@click.option(
    "-q", "--quantize", "--outtype", type=options.TYPE, default="f16", help="The weights' type."
)
@click.option(
    "-o",
    "--outfile",
    type=click.Path(dir_okay=False, path_type=Path),
    help="[default: NAME-TYPE.gguf]",
)
def convert(
    model: str | None, model_option: str | None, quantize: str, outfile: Path | None
) -> None:
    """Write a Hugging Face id or folder as a GGUF file, and print its path."""
    from refengine.weights.convert import convert_folder  # its libraries are slow to import

    source = options.one_model(model, model_option)
    outfile = outfile or Path(f"{Path(source).resolve().name}-{quantize}.gguf")
    convert_folder(find_folder(source), outfile, quantize)
    if descriptor_named(outfile) != 1:  # or the path would land at the end of the model
        report(str(outfile))
