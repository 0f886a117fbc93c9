"""`guildry build`: an image with the user's code, and the manifests that run it."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from guildry.cli.manifests import Files, print_manifests, read_or_refuse, refusing


def build(
    files: Files,
    tag: Annotated[
        str, typer.Option("--tag", "-t", metavar="NAME", help="The image's name. A hash is added to its tag.")
    ],
    code: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The sources. Default: the first manifest's folder.")
    ] = None,
    requirements: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For pip. Default: requirements.txt in the sources.")
    ] = None,
    init_script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Runs before pip, as root, among the sources.")
    ] = None,
    base_image: Annotated[
        str | None, typer.Option(metavar="NAME", help="Guildry's image. Default: guildry:<this version>.")
    ] = None,
    builder: Annotated[
        str | None, typer.Option(metavar="NAME", help="docker or buildah. Default: docker, if it answers.")
    ] = None,
    push: Annotated[bool, typer.Option("--push", help="Push the image to its registry.")] = False,
) -> None:
    """Build an image of your code, and print the manifests that use it, for `kubectl apply -f -`."""
    from guildry.launchers.images import Builder, Recipe
    from guildry.spec.reading import read_documents
    from guildry.spec.writing import to_yaml

    manifests = read_or_refuse(files)
    code = code or manifests.folders[0]
    if requirements is None and (code / "requirements.txt").is_file():
        requirements = code / "requirements.txt"
    recipe = Recipe(code, base_image or f"guildry:{version('guildry')}", requirements, init_script)
    ours = [resource for resource in manifests.resources if resource.spec is not None]
    guilds = {resource.name for resource in ours if resource.kind == "Guild"}

    def takes_the_image(body: Any) -> bool:
        spec = body["spec"]
        return body["kind"] == "Guild" or (spec["guild"] not in guilds and "image" not in spec)

    for resource in ours:
        if resource.kind == "Guild":
            resource.body["spec"].pop("image", None)
    with refusing():
        tool = Builder(builder)
        image = tool.build(recipe, tag)
        output = tool.render_inside(image, to_yaml(resource.body for resource in ours).encode())
        for resource, document in zip(ours, read_documents(image, output), strict=True):
            resource.body = document.root.value
            if takes_the_image(resource.body):
                resource.body["spec"]["image"] = image
        if push:
            tool.push(image)
    print(f"Built {image}", file=sys.stderr)
    print_manifests(resource.body for resource in manifests.resources)
