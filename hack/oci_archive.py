"""Writes one image of an OCI layout to standard output, without the blobs that standard input lists.

containerd takes an archive that lacks blobs which it already has, so a reload costs only the new layer.
"""

import io
import json
import sys
import tarfile
from pathlib import Path


def blob(digest: str) -> str:
    return "blobs/" + digest.replace(":", "/")


def main(layout: Path, name: str) -> None:
    known = set(sys.stdin.read().split())
    index = json.loads((layout / "index.json").read_text())
    [entry] = [each for each in index["manifests"] if name in each.get("annotations", {}).values()]
    entry["annotations"]["io.containerd.image.name"] = name
    manifest = json.loads((layout / blob(entry["digest"])).read_text())
    layers = [layer for layer in manifest["layers"] if layer["digest"] not in known]
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        archive.add(layout / "oci-layout", "oci-layout")
        text = json.dumps({**index, "manifests": [entry]}).encode()
        header = tarfile.TarInfo("index.json")
        header.size = len(text)
        archive.addfile(header, io.BytesIO(text))
        for part in (entry, manifest["config"], *layers):
            archive.add(layout / blob(part["digest"]), blob(part["digest"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
