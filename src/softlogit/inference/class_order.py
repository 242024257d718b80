"""The class order of a table, which determines its reference class and its offset columns."""

from typing import Any, NamedTuple

from softlogit.array_types import Array, FloatArray, IndexArray
from softlogit.inputs.data.labels import to_label_list
from softlogit.inputs.data.targets import read_offset
from softlogit.inputs.frames.category_codes import get_declared_categories
from softlogit.inputs.frames.dataframes import get_column_names, get_shape, is_dask_frame_or_series


class ClassOrder(NamedTuple):
    """The classes in the order of every array that has a column for each class."""

    classes: Array
    reference_index: int
    vector_offset_index: int = 1
    """With two classes, the index of the class to whose log odds a vector offset is added."""
    requires_named_offset: bool = False
    """True if y declares another order, so that an unlabeled matrix offset is ambiguous."""
    reference_candidates: tuple[int, ...] = ()
    """The indices of the classes that may be the reference, in order of preference."""

    def select_classes(self, indices: IndexArray) -> ClassOrder:
        """Return the `ClassOrder` restricted to `indices`, the classes with positive weight."""
        selected_indices = indices.tolist()
        candidates = [index for index in self.reference_candidates if index in selected_indices]
        if not candidates:
            reference = to_label_list(self.classes)[self.reference_index]
            raise ValueError(
                f"reference must be a class with positive total weight; got {reference!r}."
            )
        return self._replace(
            classes=self.classes[indices], reference_index=selected_indices.index(candidates[0])
        )

    def read_offset(self, offset: Any, n_rows: int) -> FloatArray | None:
        """Return `offset` in the format of `Targets.offset`.

        With two classes, the result is added to the log odds of the second class.
        """
        array = read_offset(offset, n_rows, self.classes)
        if array is None:
            return None
        if _is_vector(offset):
            return array if self.vector_offset_index == 1 else -array
        labels = to_label_list(self.classes)
        if self.requires_named_offset and set(get_column_names(offset, "offset") or []) != set(
            labels
        ):
            raise ValueError(
                f"offset must be a data frame whose column names are the classes {labels}; got "
                f"column names {get_column_names(offset, 'offset')}. y declares a different class "
                "order, so positional columns are ambiguous."
            )
        return array


def read_class_order(classes: Array, y: Any, reference: Any) -> ClassOrder:
    """Return the `ClassOrder` for `classes` and `reference`.

    A vector offset applies to the log odds that the table reports. The default `reference` is the
    first category or column of `y`, or else the first class.
    """
    labels = to_label_list(classes)
    declared_labels = [label for label in _get_declared_order(y) if label in labels]
    if reference is not None and reference not in labels:
        raise ValueError(f"reference must be one of the classes {labels}; got {reference!r}.")
    candidates = tuple(
        map(labels.index, (declared_labels or labels) if reference is None else [reference])
    )
    has_other_order = bool(declared_labels) and declared_labels != labels
    return ClassOrder(classes, candidates[0], int(candidates[0] == 0), has_other_order, candidates)


def adopt_model_offset(order: ClassOrder, offset: Any, reference: Any) -> ClassOrder:
    """Return `order` for a fitted model, which adds a vector offset to the second class.

    Raise ValueError if `offset` is a vector, `reference` is None, and the default reference is the
    second class.
    """
    if offset is not None and _is_vector(offset) and order.reference_index and reference is None:
        first_class, second_class = to_label_list(order.classes)
        raise ValueError(
            f"reference is required, because offset applies to the log odds of {second_class!r}, "
            "which y declares as the reference class; got reference=None. If offset is meant for "
            f"the log odds of {first_class!r}, negate it and refit, or use multinom. Then pass "
            f"reference={second_class!r} or reference={first_class!r}."
        )
    return order._replace(vector_offset_index=1, requires_named_offset=False)


def _get_declared_order(y: Any) -> list[Any]:
    names = get_column_names(y, "y")
    return names if names is not None and len(names) > 1 else get_declared_categories(y)


def _is_vector(offset: Any) -> bool:
    if is_dask_frame_or_series(offset):
        offset = offset._meta
    return get_shape(offset, "offset")[1:] in ((), (1,))
