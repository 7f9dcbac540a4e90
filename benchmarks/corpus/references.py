"""Take each tool's reference captures after a long fixed wait, and keep them in a folder."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from benchmarks.corpus import comparison
from benchmarks.corpus.captures import Target, Tool

_AT_ONCE = 4
_SAMPLES = {"dash-pdf": 24}
"""The captures that need several references. Dash's columns vary by part of a pixel on paper, however long the wait."""


class References:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def capture_missing(self, tool: Tool, targets: Sequence[Target], wait_s: int) -> None:
        (self._folder / tool.name).mkdir(parents=True, exist_ok=True)
        missing = [target for target in targets if not self.get_path(tool.name, target).exists()]
        samples = [(target, number) for target in missing for number in range(_SAMPLES.get(target.name, 1))]
        captures, errors = tool.capture_references([target for target, _ in samples], _AT_ONCE, wait_s), []
        for (target, number), capture in zip(samples, captures, strict=True):
            if capture.error:
                errors.append(f"Could not take the {tool.name} reference of {target.name}: {capture.error}")
                continue
            path = self.get_path(tool.name, target, number)
            path.with_suffix(".json").write_text(json.dumps({"warnings": sorted(capture.warnings)}))
            comparison.to_image(capture.content).save(path)
        if errors:
            raise RuntimeError("\n".join(errors))

    def cross_check(self, tools: Sequence[str], targets: Sequence[Target]) -> dict[str, list[str]]:
        """List the pages whose references disagree with each other, so that one of them is probably wrong."""
        screenshots, lists = [target for target in targets if target.format == "png"], {}
        if len(tools) > 1:
            lists["png_references_that_differ"] = [
                png.page
                for png in screenshots
                if comparison.describe_difference(*(self.read_image(tool, png) for tool in tools))
            ]
        if pairs := [(png, pdf) for png in screenshots if (pdf := replace(png, format="pdf")) in targets]:
            for tool in tools:
                lists[f"{tool}_pdf_references_lacking_a_colour"] = [
                    png.page
                    for png, pdf in pairs
                    if comparison.lacks_main_colour(self.read_image(tool, pdf), self.read_image(tool, png))
                ]
        return lists

    def get_path(self, tool: str, target: Target, number: int = 0) -> Path:
        return self._folder / tool / (f"{target.name}-{number}.png" if number else f"{target.name}.png")

    def read_image(self, tool: str, target: Target, number: int = 0) -> Image.Image:
        return comparison.to_image(self.get_path(tool, target, number).read_bytes())

    def describe_difference(self, tool: str, target: Target, image: Image.Image) -> str | None:
        """Return None if the image matches one of the target's references."""
        for number in range(_SAMPLES.get(target.name, 1)):
            if not (difference := comparison.describe_difference(image, self.read_image(tool, target, number))):
                break
        return difference

    def read_warnings(self, tool: str, target: Target) -> set[str]:
        return set(json.loads(self.get_path(tool, target).with_suffix(".json").read_text())["warnings"])
