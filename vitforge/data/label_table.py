"""Find the column of a label table that names images, and the one that labels them."""

from collections.abc import Iterable

from vitforge.data.classes import Classes
from vitforge.data.folders import has_image_suffix
from vitforge.data.image_names import ImageNames
from vitforge.data.label_rows import Row
from vitforge.errors import InputError
from vitforge.options import LabelOptions

_LABEL = "label"
# What pandas calls its row numbers once a table has been saved, read and saved again.
_ROW_NUMBERS = "unnamed: 0"
_HOT, _COLD = ("1", "1.0", "true"), ("0", "0.0", "false")


class ImageTable:
    """`rows` are those under the `headings`, and `image_column` is the one that names images.

    `label_column` is the one that the user chose or that is headed `label`, if there is one.
    `others` are all the columns that have values, apart from images and row numbers.
    """

    def __init__(self, rows: list[Row], names: ImageNames, options: LabelOptions) -> None:
        self._names = names
        # Any number could be a file's name without its suffix, so whole names come first.
        self._has_suffixes = any(has_image_suffix(cell) for row in rows for cell in row.cells)
        self._headings, self.rows = self._split_headings(rows, options)
        self._columns = sorted({c for row in self.rows for c, x in enumerate(row.cells) if x})
        label = self._chosen(options.label_column, "--label-column")
        if label is None and len(headed := self._headed(_LABEL)) == 1:
            (label,) = headed
        image = self._chosen(options.image_column, "--image-column")
        images = self._image_columns(label) if image is None else [image]
        self.image_column, self.label_column = images[0], label
        if label == image is not None:
            raise InputError("one column cannot hold both images and labels. Choose another.")
        self.others = [c for c in self._columns if c not in images and not self._is_row_numbers(c)]

    def heading(self, column: int) -> str:
        return Row("", self._headings).cell(column)

    def require_headed(self, row: Row) -> None:
        if self._headings and any(row.cells[len(self._headings) :]):
            raise InputError("it has more cells than there are headings. Quote or head the rest.")

    def class_columns(self, classes: Classes) -> list[int] | None:
        """The column that each class heads, in the model's order. None if a class has none."""
        found: dict[int | None, list[int]] = {}
        for column in self.others:
            found.setdefault(classes.find(self.heading(column)), []).append(column)
        if any(len(found.get(index, ())) != 1 for index in range(len(classes.names))):
            return None
        return [found[index][0] for index in range(len(classes.names))]

    def _names_image(self, cell: str) -> bool:
        return has_image_suffix(cell) == self._has_suffixes and bool(self._names.find(cell))

    def _split_headings(
        self, rows: list[Row], options: LabelOptions
    ) -> tuple[list[str], list[Row]]:
        """Of the rows above the first image, the headings are the last with a heading that we seek.

        If none has one they are the widest, since a title is narrower than its table.
        """
        sought = {_LABEL} | {
            given.casefold()
            for given in (options.image_column, options.label_column)
            if isinstance(given, str) and not given.isdecimal()
        }
        above = []
        for row in rows:
            if any(has_image_suffix(cell) or self._names_image(cell) for cell in row.cells):
                break
            above.append(row)
        if len(above) == len(rows):
            raise self._no_images()
        headed = [row for row in above if sought & {cell.casefold() for cell in row.cells}]
        widest = max(reversed(above), key=lambda row: sum(map(bool, row.cells)), default=None)
        header = headed[-1] if headed else widest
        if header is None or len(header.cells) < 2:
            return [], rows[len(above) :]
        return header.cells, rows[above.index(header) + 1 :]

    def _headed(self, heading: str) -> list[int]:
        return [c for c, x in enumerate(self._headings) if x.casefold() == heading.casefold()]

    def _chosen(self, given: str | int | None, option: str) -> int | None:
        if given is None:
            return None
        found = [int(given) - 1] if str(given).isdecimal() else self._headed(str(given))
        if len(found) != 1 or found[0] not in self._columns:
            raise InputError(
                f"{option} {given} does not pick out a column that has values. "
                f"Choose from {self.listed(self._columns)}."
            )
        return found[0]

    def _is_row_numbers(self, column: int) -> bool:
        """Whether it is a first column of numbers with no heading, as pandas and R write."""
        return (
            bool(self._headings)
            and column == 0
            and self._headings[0].casefold() in ("", _ROW_NUMBERS)
            and all(row.cell(0).isdecimal() for row in self.rows)
        )

    def _image_columns(self, label: int | None) -> list[int]:
        """The columns that name images. If there are several, they must name the same ones."""
        columns = [
            column
            for column in self._columns
            if column != label and any(self._names_image(row.cell(column)) for row in self.rows)
        ]
        if not columns:
            raise self._no_images()
        if self._has_suffixes:
            found = [[self._names.find(row.cell(c)) for row in self.rows] for c in columns]
            if all(images == found[0] for images in found):
                return columns
        else:
            # Labels that look like names give themselves away by repeating.
            if label is None and len(self._columns) == 2:
                columns = [c for c in columns if not self._repeats(c)] or columns
            if len(columns) == 1 and not self._is_row_numbers(columns[0]):
                return columns
        raise InputError(
            f"it is unclear whether {self.listed(columns, 'or')} names the images. "
            "Choose with --image-column."
        )

    def _repeats(self, column: int) -> bool:
        distinct_rows = {tuple(row.cells) for row in self.rows}
        return len({row.cell(column) for row in self.rows}) < len(distinct_rows)

    def listed(self, columns: Iterable[int], joint: str = "and") -> str:
        return f" {joint} ".join(
            f"column {c + 1}" + (f" ({self.heading(c)})" if self.heading(c) else "")
            for c in columns
        )

    def _no_images(self) -> InputError:
        return InputError(
            f"No line names an image in {self._names.root}. "
            "Write one `file name, label` a line, with names relative to that folder."
        )


class LabelTable:
    """Reads the one label of each row of a classifier's table."""

    def __init__(self, table: ImageTable, classes: Classes) -> None:
        self._table, chosen = table, table.label_column
        self._label_columns = self._others(classes) if chosen is None else [chosen]

    def label(self, row: Row) -> str:
        self._table.require_headed(row)
        cells = [row.cell(column) for column in self._label_columns]
        if len(cells) > 1:
            hot = [c for c in self._label_columns if row.cell(c).casefold() not in _COLD]
            if len(hot) != 1 or row.cell(hot[0]).casefold() not in _HOT:
                raise InputError("one-hot columns need one 1 in a row, and 0 in all the others.")
            return self._table.heading(hot[0])
        if not any(cells):
            raise InputError("the image has no label. Give it one, or remove the line.")
        return cells[0]

    def _others(self, classes: Classes) -> list[int]:
        """The only other column, or else one-hot columns that are each headed by a class name."""
        table, others = self._table, self._table.others
        headings = [table.heading(column) for column in others]
        if len(others) > 1 and any(classes.find(heading) is None for heading in headings):
            raise InputError(
                f"more than one column could be the label: {table.listed(others)}. Head the right "
                "one `label`, or choose with --label-column. Head one-hot columns by class name."
            )
        is_flag = len(others) == 1 and all(
            row.cell(others[0]) in _HOT + _COLD for row in table.rows
        )
        if is_flag and not headings[0].isdecimal() and classes.find(headings[0]) is not None:
            raise InputError(
                f"{table.listed(others)} is headed by a class, so 1 could mean that class or index "
                "1. Choose it with --label-column if it holds indices, or write the class names."
            )
        return others
