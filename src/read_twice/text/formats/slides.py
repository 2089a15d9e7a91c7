"""A PPTX presentation's slides as Markdown, by python-pptx."""

import io
from collections.abc import Iterator
from typing import Any

from read_twice.support.dependencies import needs
from read_twice.text.formats.archives import opened_archive
from read_twice.text.formats.grids import markdown_table


def pptx_slides(content: bytes, name: str) -> list[str]:
    """Each slide's title, texts, tables, charts' figures and notes."""
    library = needs("pptx", "documents")
    with opened_archive(content, name):
        slides = library.Presentation(io.BytesIO(content)).slides
        return ["\n\n".join(filter(str.strip, _slide(slide, number))) for number, slide in enumerate(slides, 1)]


def _slide(slide: Any, number: int) -> Iterator[str]:
    title = slide.shapes.title
    words = " ".join(_text(title.text_frame).split()) if title is not None else ""
    yield f"# {words or f'Slide {number}'}"
    for shape in slide.shapes:
        if shape != title:
            yield from _shape(shape)
    if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame) is not None:
        yield _text(notes)


def _shape(shape: Any) -> Iterator[str]:
    for member in getattr(shape, "shapes", ()):
        yield from _shape(member)
    if shape.has_text_frame:
        yield _text(shape.text_frame)
    if getattr(shape, "has_table", False):
        yield markdown_table([[_text(cell.text_frame) for cell in row.cells] for row in shape.table.rows])
    if getattr(shape, "has_chart", False):
        yield from _chart(shape.chart)


def _chart(chart: Any) -> Iterator[str]:
    if chart.has_title:
        yield _text(chart.chart_title.text_frame)
    for plot in chart.plots:
        for series in plot.series:
            points = zip(plot.categories, series.values, strict=False)
            yield f"{series.name}: " + "; ".join(f"{name}: {value:.15g}" for name, value in points if value is not None)


def _text(frame: Any) -> str:
    """A superscript follows a ^, and a subscript a _."""
    for run in (run for paragraph in frame.paragraphs for run in paragraph.runs):
        shift = run.font._element.get("baseline", "0").rstrip("%")  # the library has no property for it
        if float(shift):
            run.text = ("^" if float(shift) > 0 else "_") + run.text
    return "\n\n".join(paragraph.text.replace("\v", "\n") for paragraph in frame.paragraphs if paragraph.text.strip())
