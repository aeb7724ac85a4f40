"""ModernBERT's `train_loader` and `eval_loader` blocks. docs/from-modernbert.md says what becomes of each key."""

from collections.abc import Mapping
from typing import Any

from feedline.config.arguments import checked, parameters_of
from feedline.config.document import KEYWORDS, Place
from feedline.config.modernbert.batches import BatchForm
from feedline.config.modernbert.block import Keywords, parse_block
from feedline.config.modernbert.data import TextData, tokens_per_row
from feedline.config.modernbert.sizes import Sizes, sizes_of
from feedline.config.pipeline import Pipeline
from feedline.dataset.base import Dataset
from feedline.loader.loader import EvalLoader, Internals, Loader
from feedline.loader.ranks import find_coordinates, mesh_coordinates
from feedline.order.steps import EvenTailSharding

_FOR_LOADER = ("rank", "world_size", "mesh", "data_axes", "output", "device", "prefetch", "locality", "workers")


class _TextPipeline(Pipeline):
    """Beside the loader's own, its options hold `sizes` and `form`. The commands leave both out."""

    def check_sizes(self) -> None:
        if "sizes" not in self.options:
            super().check_sizes()
        elif self.options["sizes"] is None:
            raise KEYWORDS.error("ModernBERT's block has no batch size. Pass device_batch_size or global_batch_size.")

    def loader(self, ds: Dataset) -> Loader | EvalLoader:
        options = dict(self.options)
        sizes: Sizes | None = options.pop("sizes", None)
        form: BatchForm | None = options.pop("form", None)
        if sizes:
            options["global_batch_size"] = sizes.schedule(tokens_per_row(ds))
        with self.place.blamed():
            loader = self.kind(ds, **options)
        if form:  # it is no stage of the dataset, since it changes a batch's number of rows
            Internals(loader).customize(form, EvenTailSharding)
        return loader


def parse(document: dict[Any, Any], place: Place, given: dict[str, Any], name: str | None) -> Pipeline:
    """`given` holds the keywords beside the block, and `name` is its own key in its config, if that is known."""
    block, data = parse_block(document, place)
    for_loader = {key: each for key, each in parameters_of(Loader).items() if key in _FOR_LOADER}
    given = checked(parameters_of(Keywords) | for_loader, given, KEYWORDS)
    options: dict[str, Any] = {"output": "torch"}
    options |= {key: given.pop(key) for key in _FOR_LOADER if key in given}
    keywords = Keywords(**given)
    is_eval = is_for_evaluation(name) if keywords.eval is None else keywords.eval
    if is_eval and block.batch_size_warmup_tokens:
        raise (place / "batch_size_warmup_tokens").error("an evaluation has no warm-up. Leave it out.")
    if not is_eval:
        options["last"] = "drop" if block.drop_last else "pad"
    text = TextData(data, block.sequence_packing, keywords, place / "dataset")
    with place.blamed():
        sizes = sizes_of(block, keywords, _world_size(options))
    form = BatchForm(sizes.microbatch if sizes and block.sequence_packing else None, text.labels.pad_id)
    options |= {"sizes": sizes, "form": form}
    return _TextPipeline(text.open, text.sources, EvalLoader if is_eval else Loader, options, text.tokenizer, place)


def is_for_evaluation(name: str | None) -> bool:
    return name is not None and name.startswith(("eval", "val", "test"))


def _world_size(options: Mapping[str, Any]) -> int:
    placed = mesh_coordinates(options.get("mesh"), options.get("data_axes"))
    return (placed or find_coordinates(options.get("rank"), options.get("world_size"))).world_size
