"""The `fit` of the estimators that cross-validate, with scikit-learn's metadata routing."""

from typing import Any, ClassVar, Self

from sklearn import get_config
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from softlogit.estimators.base import LinearClassifier
from softlogit.inputs.frames.name_alignment import sort_class_columns
from softlogit.kernels.runtime.resources import enforce_memory_limit

# The keys are the names of the callees, "split" and "score".
RoutedMetadata = dict[str, dict[str, Any]]


class RoutingClassifier(LinearClassifier):
    """A classifier that routes metadata to its splitter `cv`, and to its scorer if it has one."""

    # Like scikit-learn's group splitters, `fit` requests `groups` by default.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    @enforce_memory_limit
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        groups: Any = None,
        **params: Any,
    ) -> Self:
        """Select the hyperparameters, and fit the selected model to all rows.

        Parameters
        ----------
        X : array-like, sparse matrix or data frame of shape (n_samples, n_features)
            The features.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            Labels, or a matrix of probabilities or counts.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights. A row of weight w is equivalent to w copies of the row.
        offset : array-like of shape (n_samples, n_classes), optional
            A fixed term added to the logits. For two classes, it may be a log-odds offset of shape
            (n_samples,).
        groups : array-like of shape (n_samples,), optional
            Group labels. Rows with the same label are assigned to the same fold.
        **params
            Metadata for the splitter and the scorer, if scikit-learn's metadata routing is enabled.
        """
        routed_metadata = self._route_metadata(
            "fit", params, sample_weight=sample_weight, groups=groups
        )
        routed_metadata["split"] = {"groups": groups, **routed_metadata["split"]}
        self._select_and_fit(
            X, sort_class_columns(y, offset), sample_weight, offset, routed_metadata
        )
        return self

    def _select_and_fit(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, routed_metadata: RoutedMetadata
    ) -> None:
        raise NotImplementedError

    def get_metadata_routing(self) -> Any:
        """Return a router with the metadata requests of this estimator and of its splitter."""
        method_mapping = MethodMapping().add(caller="fit", callee="split")
        router = MetadataRouter(owner=self).add_self_request(self)
        return router.add(splitter=self.cv, method_mapping=method_mapping)

    def _route_metadata(
        self, method: str, params: dict[str, Any], **named_arguments: Any
    ) -> RoutedMetadata:
        """Return the metadata that `method` passes to the splitter and to the scorer.

        `named_arguments` are in the signature of `method`, and `params` are its extra keywords.
        """
        arguments = {name: value for name, value in named_arguments.items() if value is not None}
        routed_metadata: RoutedMetadata = {"split": {}, "score": {}}
        if not get_config()["enable_metadata_routing"]:
            if params:
                raise TypeError(
                    f"{method} got the unexpected keyword arguments {sorted(params)}. To pass them "
                    "to a splitter or scorer, use sklearn.set_config(enable_metadata_routing=True)."
                )
            if "sample_weight" in arguments:
                routed_metadata["score"] = {"sample_weight": arguments["sample_weight"]}
        elif arguments or params:
            for metadata_by_callee in process_routing(self, method, **arguments, **params).values():
                routed_metadata.update(metadata_by_callee)
        return routed_metadata
