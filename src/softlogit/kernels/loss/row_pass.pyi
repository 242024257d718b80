from softlogit.array_types import FloatArray, IndexArray

class TargetsView:
    def __init__(
        self,
        n_classes: int,
        labels: IndexArray | None = None,
        targets: FloatArray | None = None,
        weights: FloatArray | None = None,
        offset: FloatArray | None = None,
        smoothing: float = 0.0,
    ) -> None: ...

class LabelsView(TargetsView):
    def __init__(
        self,
        starts: IndexArray,
        rows: IndexArray,
        columns: IndexArray,
        class_weights: FloatArray,
        weights: FloatArray | None,
        first_row: int,
    ) -> None: ...
